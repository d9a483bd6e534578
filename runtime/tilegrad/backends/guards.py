"""Keeps from onnxruntime's kernels the operands that they get wrong or die of."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir
import onnxruntime

from tilegrad.backends import sums
from tilegrad_compiler.core.dtypes import FLOATS, INT64
from tilegrad_compiler.core.symbols import bounds
from tilegrad_compiler.core.values import Array, Step, Value, apply, op
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.passes.pipeline import Pass
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def guarding(is_exempt: Callable[[Step], bool] = lambda _: False) -> Pass:
    def guard(step: Step) -> Replacement:
        return None if is_exempt(step) else _GUARDS[step.operator.name](step, *step.inputs)

    def guard_kernels(graph: ir.Graph) -> None:
        rewrite(graph, guard, {node for node in graph if node.op_type in _GUARDS}.__contains__)

    return guard_kernels


def _erf(_: Step, x: Value) -> Value | None:
    return op.Where(op.Equal(x, x), op.Erf(x), x)


def _division(step: Step, a: Value, b: Value) -> Replacement:
    if a.dtype in FLOATS:
        return None
    divisor = b if isinstance(b, Array) and (b.data > 0).all() else _safe_divisor(a, b)
    if step.operator.name == "Mod" and a.dtype == INT64:  # some versions go through float64
        return a - a / divisor * divisor
    return None if divisor is b else apply(step.operator.name, a, divisor)


def _safe_divisor(a: Value, b: Value) -> Value:
    """The processor traps on a zero, and on the lowest integer by -1, which must wrap around."""
    traps = by_zero = op.Equal(b, 0) & op.Equal(a, a)  # of each division that is really made
    if lowest := np.iinfo(a.dtype).min:
        traps = traps | (op.Equal(a, lowest) & op.Equal(b, -1))
    return op.Where(traps, 1, checked(b, ~by_zero, "an integer is divided by zero"))


def _top(step: Step, x: Value) -> Replacement:
    others = (axis for axis in range(x.ndim) if axis != step.attributes["axis"])
    if not (thin := [axis for axis in others if bounds(x.shape[axis])[0] < 1]):
        return None
    results = apply("TopK", reduce(partial(sums.lengthened, neutral=0), thin, x), **step.attributes)
    for axis in thin:
        results = [narrow(y, axis, 0, x.shape[axis]) for y in results]
    return results


def _of_int64(formula: Callable[..., Value], step: Step, *inputs: Value) -> Value | None:
    if inputs[0].dtype != INT64:
        return None
    return formula(*inputs, **step.attributes).reshape(*step.outputs[0].shape)


def _by_position(finder: str, x: Value, *, axes: tuple[int, ...], keepdims: bool) -> Value:
    for axis in axes:
        x = op.GatherElements(x, getattr(op, finder)(x, axis=axis), axis=axis)
    return x


_COMPARING: dict[str, Callable[..., Value]] = {
    "Max": lambda a, b: op.Where(a < b, b, a),
    "Min": lambda a, b: op.Where(a < b, a, b),
    "Sign": lambda x: (x > 0).cast(INT64) - (x < 0).cast(INT64),
    "ReduceMax": partial(_by_position, "ArgMax"),
    "ReduceMin": partial(_by_position, "ArgMin"),
}
_GUARDS: dict[str, Callable[..., Replacement]] = {
    "Div": _division,
    "Mod": _division,
    "ReduceSum": sums.accurate_sum,
    "ReduceProd": sums.accurate_product,
    "CumSum": sums.accurate_running_sum,
}
if _VERSION < (1, 29):  # it loses NaN
    _GUARDS["Erf"] = _erf
if _VERSION < (1, 32):  # it compares the lower 32 bits as if they had a sign
    _GUARDS |= {name: partial(_of_int64, formula) for name, formula in _COMPARING.items()}
    _GUARDS["TopK"] = _top  # it divides by the number of rows
