"""Hands products to cuBLAS, convolutions to cuDNN, and small recurrent layers to their own kernel.

The provider calls those libraries too. But it has one switch for TF32, no gradient for a filter,
and no float32 result of 16-bit operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cuda.narrow_kernels import before_widening, type_before, types_after
from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS, HALVES, DType
from tilegrad_compiler.core.shapes import Shape
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Operator, Step, Value, current_interpreter, full
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.operators.windows import Windows
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_GATES = {"lstm": 4, "gru": 3}
_SAVED = 5  # vectors for each step of a recurrence, as in recurrences.cuh
_LARGEST_BLOCK, _MOST_SEQUENCES = 1024, 512


def _multiplied(a: Value, b: Value, *, transA: bool, transB: bool, to: DType) -> Value:
    batch = max(a.shape[:-2], b.shape[:-2], key=len)
    return Value((*batch, a.shape[transA - 2], b.shape[-1 - transB]), to)


def _convolved(x: Value, _: Value, *, shape: Shape, **__: Any) -> Value:
    return Value(shape, x.dtype)


def _recurred(driven: Value, _: Value, __: Value, *state: Value, **___: Any) -> list[Value]:
    """The outputs, what the gradient needs, and the last states."""
    (time, batch, _gates), width = driven.shape, state[0].shape[1]
    shapes = (time, batch, width), (time, batch, width * _SAVED), *(x.shape for x in state)
    return [Value(shape, FLOAT32) for shape in shapes]


def _recurred_back(_: Value, w: Value, g: Value, *state: Value, **settings: Any) -> list[Value]:
    of_gates = [(*g.shape[:2], w.shape[0])] * (2 if settings["gates"] == _GATES["gru"] else 1)
    return [Value(shape, FLOAT32) for shape in (*of_gates, *(x.shape for x in state))]


_TYPES: dict[str, Callable[..., Any]] = {
    "Product": _multiplied,
    "Convolution": _convolved,
    "ConvolutionGradInput": _convolved,
    "ConvolutionGradWeight": _convolved,
    "Recurring": _recurred,
    "RecurringBack": _recurred_back,
}
CALLED = {name: Operator(name, infer, widens=False) for name, infer in _TYPES.items()}


def use_libraries(graph: ir.Graph) -> None:
    def take_over(step: Step) -> Replacement:
        rule = _RULES[step.operator.name]
        return rule(step, *step.inputs, **step.attributes) if is_called(step) else None

    rewrite(graph, take_over, lambda node: node.op_type in _RULES)


def is_called(step: Step) -> bool:
    values, rule = [*filter(None, step.inputs), *step.outputs], _RULES.get(step.operator.name)
    if not rule or values[0].dtype not in FLOATS or any(0 in x.shape for x in values):
        return False
    if rule is _convolution:
        return _fits_cudnn(step)
    return rule is _product or _fits_a_block(step)


def _fits_cudnn(step: Step) -> bool:
    x, other, *_ = filter(None, step.inputs)
    roles = {"Conv": (x, other, step.outputs[0]), "ConvGradWeight": (x, step.outputs[0], other)}
    wide, weight, narrow = roles.get(step.operator.name, (step.outputs[0], other, x))
    geometry = (step.attributes[key] for key in ("strides", "pads", "dilations"))
    windows = Windows(weight.shape[2:], *geometry)
    is_plain = windows.rank <= 3 and windows.before == windows.after
    return is_plain and windows.counts(wide.shape[2:]) == narrow.shape[2:]


def _fits_a_block(step: Step) -> bool:
    """Each block reads all weights at each step, so larger layers are better served by products."""
    is_forward = step.operator.name == "Recurrence"
    driven = step.inputs[not is_forward]
    if not driven or step.attributes["cell"] not in _GATES or (is_forward and step.inputs[3]):
        return False
    _, batch, gates = driven.shape
    is_small = isinstance(gates, int) and gates <= _LARGEST_BLOCK
    return is_small and typical(batch) <= _MOST_SEQUENCES and driven.dtype == FLOAT32


def _call(name: str, *operands: Value, **attributes: Any) -> Sequence[Value]:
    return current_interpreter().apply(CALLED[name], operands, attributes)


def _narrowed(a: Value, b: Value) -> Sequence[Value]:
    """Functions compute in float32 between casts, and the tensor cores do the same inside."""
    is_narrow = a.dtype == FLOAT32 and type_before(a) == type_before(b) in HALVES
    return (before_widening(a), before_widening(b)) if is_narrow else (a, b)


def _product(
    step: Step,
    a: Value,
    b: Value,
    bias: Value | None = None,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    (y,), (a, b) = step.outputs, _narrowed(a, b)
    (a, transA), (b, transB) = _matrices(a, transA, y.shape), _matrices(b, transB, y.shape)
    if a.ndim == b.ndim == 2 != y.ndim:
        a = a.expand(*y.shape[:-2], *a.shape)
    to = a.dtype if types_after(y) == {a.dtype} else y.dtype
    product = _call("Product", a, b, transA=transA, transB=transB, to=to)[0].cast(y.dtype)
    return product if bias is None else product + bias


def _matrices(x: Value, is_flipped: bool, result: Shape) -> tuple[Value, bool]:
    """One for all of the batch, or one for each. Rows that lie together are left so."""
    if (move := producer(x, "Transpose")) and move.attributes["perm"][-2] == x.ndim - 1:
        *batch, rows, columns = move.attributes["perm"]
        x, is_flipped = (move.inputs[0] or x).permute(*batch, columns, rows), not is_flipped
    if all(size == 1 for size in x.shape[:-2]):
        return x.reshape(*x.shape[-2:]), bool(is_flipped)
    return x.expand(*result[:-2], *x.shape[-2:]), bool(is_flipped)


def _convolution(step: Step, x: Value, w: Value, bias: Value | None = None, **given: Any) -> Value:
    (y,), names = step.outputs, {"Conv": "Convolution", "ConvGradWeight": "ConvolutionGradWeight"}
    x, w = _narrowed(x, w) if types_after(y) == {type_before(x)} else (x, w)
    geometry = {key: given[key] for key in ("group", "strides", "pads", "dilations")}
    name = names.get(step.operator.name, "ConvolutionGradInput")
    result = _call(name, x, w, shape=y.shape, **geometry)[0].cast(y.dtype)
    return result if bias is None else result + bias.reshape(bias.size, *[1] * (y.ndim - 2))


def _recurring(
    driven: Value, weight: Value, bias: Value | None, state: Sequence[Value], **settings: Any
) -> Sequence[Value]:
    bias = bias or full(weight.shape[:1], 0, FLOAT32)
    return _call("Recurring", driven, weight.swap(0, 1), bias, *state, **settings)


def _recurrence(_: Step, *inputs: Any, cell: str, reverse: bool) -> Sequence[Value]:
    driven, weight, bias, _projection, *state = inputs
    outputs, _saved, *last = _recurring(
        driven, weight, bias, state, gates=_GATES[cell], reverse=reverse
    )
    return outputs, *last


def _recurrence_grad(_: Step, *inputs: Any, cell: str, reverse: bool) -> Sequence[Value]:
    """Its forward pass is merged with the first one, if that is in the same graph."""
    _outputs, driven, weight, bias, *rest = inputs
    settings, count = {"gates": _GATES[cell], "reverse": reverse}, len(rest) // 2
    saved = _recurring(driven, weight, bias, rest[:count], **settings)[1]
    return _call("RecurringBack", saved, weight, *rest[count:], **settings)


_RULES: dict[str, Callable[..., Replacement]] = {
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(
        ("Conv", "ConvTranspose", "SizedConvTranspose", "ConvGradWeight"), _convolution
    ),
    "Recurrence": _recurrence,
    "RecurrenceGrad": _recurrence_grad,
}
