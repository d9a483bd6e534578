"""Conditions that are checked while a step runs."""

from __future__ import annotations

from tilegrad_compiler.core.dtypes import BOOL, INT64
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.operators.table import require


def confirmed(condition: Value, complaint: str) -> Value:
    """A scalar True, and the step fails unless all of `condition` is.

    ONNX has no assertion, but every provider checks an index.
    """
    interpreter = current_interpreter()
    if (known := interpreter.known(condition)) is not None:
        require(known.all(), complaint)
        return constant(True)
    faults = (~condition.cast(BOOL)).cast(INT64).sum(range(condition.ndim), keepdims=False)
    with interpreter.attributing(interpreter.origin._replace(complaint=complaint)):
        return op.Gather(constant([True]), faults, axis=0)


def checked(x: Value, condition: Value, complaint: str) -> Value:
    """`x`, which cannot be had unless all of `condition` is true."""
    return op.Where(confirmed(condition, complaint), x, 0)
