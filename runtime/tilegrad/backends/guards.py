"""Keeps from onnxruntime's kernels the operands that they get wrong or die of."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import onnxruntime

from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Array, Step, Value, apply, op
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_ERF_LOSES_NAN = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 29)


def guard_kernels(graph: ir.Graph) -> None:
    def guard(step: Step) -> Replacement:
        name, (a, *rest) = step.operator.name, filter(None, step.inputs)
        if name == "Erf":
            return op.Where(op.Equal(a, a), op.Erf(a), a) if _ERF_LOSES_NAN else None
        if a.dtype in FLOATS or (isinstance(b := rest[0], Array) and (b.data > 0).all()):
            return None
        return apply(name, a, _safe_divisor(a, b))

    rewrite(graph, guard, {n for n in graph if n.op_type in ("Div", "Mod", "Erf")}.__contains__)


def _safe_divisor(a: Value, b: Value) -> Value:
    """The processor traps on a zero, and on the lowest integer by -1, which must wrap around."""
    traps = by_zero = op.Equal(b, 0) & op.Equal(a, a)  # of each division that is really made
    if lowest := np.iinfo(a.dtype).min:
        traps = traps | (op.Equal(a, lowest) & op.Equal(b, -1))
    return op.Where(traps, 1, checked(b, ~by_zero, "an integer is divided by zero"))
