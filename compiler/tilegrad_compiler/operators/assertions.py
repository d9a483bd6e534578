"""Conditions that are checked while a step runs."""

from __future__ import annotations

import math

from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INT64, NDArray
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.operators.table import composite, require


def _assert_kernel(condition: NDArray, *, complaint: str) -> bool:
    require(condition.all(), complaint)
    return True


@composite("Assert", kernel=_assert_kernel, infer=lambda *_, **__: Value((), BOOL))
def _assert(condition: Value, *, complaint: str) -> Value:
    """ONNX has no assertion, so it is a bad index: the CPU's error, or else `flag_faults`'s."""
    interpreter = current_interpreter()
    faults = (~condition).cast(INT64).sum(range(condition.ndim), keepdims=False)
    with interpreter.attributing(interpreter.origin._replace(complaint=complaint)):
        return op.Gather(constant([True]), faults, axis=0)


def confirmed(condition: Value, complaint: str) -> Value:
    """A scalar True, and the step fails unless all of `condition` is."""
    if (known := current_interpreter().known(condition)) is not None:
        return constant(_assert_kernel(known, complaint=complaint))
    return op.Assert(condition.cast(BOOL), complaint=complaint)


def checked(x: Value, condition: Value, complaint: str) -> Value:
    """`x`, which cannot be had unless all of `condition` is true."""
    return op.Where(confirmed(condition, complaint), x, math.nan if x.dtype in FLOATS else 0)
