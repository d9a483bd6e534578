"""Keeps images channels last in models that mix convolutions with linear layers, as ConvNeXt does.

Each rule moves a transpose past a node, until it meets the one that undoes it. A convolution over
separate patches becomes a product, which gives the channels last by nature.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cpu.native import NATIVE, kernel_giving, once
from tilegrad_compiler.core.shapes import Shape, numel
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import OPERATORS, Operator, Step, Value, current_interpreter
from tilegrad_compiler.graph.nodes import GraphValue, producer, step_of, value_of
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_COLOURS = 4  # so few channels fill no vector of the other kernels
_LEAST_GROUPS = 8


def keep_channels_last(graph: ir.Graph) -> None:
    if any(node.op_type == "Convolution" for node in graph):
        rewrite(graph, _moved_on, lambda node: node.op_type in _RULES)
        remove_dead_code(graph)


def _moved_on(step: Step) -> Replacement:
    inputs = list(filter(None, step.inputs))
    return _RULES[step.operator.name](step, *inputs) if inputs[0].ndim == 4 else None


def _is_last(x: Value) -> bool:
    """Whether it is the transpose of a value that has its channels last."""
    step = producer(x, "Transpose")
    return step is not None and tuple(step.attributes["perm"]) == _TO_FIRST


def _is_wanted_last(y: Value) -> bool:
    readers = y.source.consumers() if isinstance(y, GraphValue) else ()
    casts = (value_of(x.outputs[0]) for x in readers if x.op_type == "Cast")
    is_turned = any(x.op_type == "Transpose" and _turns_last(step_of(x)) for x in readers)
    return is_turned or any(map(_is_wanted_last, casts))


def _turns_last(transpose: Step) -> bool:
    return tuple(transpose.attributes["perm"]) == _TO_LAST


def _last(x: Value) -> Value:
    inner = _is_last(x) and (step := producer(x)) and step.inputs[0]
    return inner or _shared("Transpose", x, perm=_TO_LAST)


def _shared(name: str, x: Value, **attributes: Any) -> Value:
    """The backward pass takes what the forward pass has moved."""
    return once(OPERATORS[name], [x], attributes)[0]


def _cancelled(step: Step, x: Value) -> Value | None:
    return _last(x) if _turns_last(step) and _is_last(x) else None


def _elementwise(step: Step, *inputs: Value) -> Value | None:
    (y,), found = step.outputs, list(map(_is_last, inputs))
    if any(x.shape != y.shape for x in inputs):
        return None
    if not (all(found) or (any(found) and _is_wanted_last(y))):
        return None
    return _applied(step.operator, [*map(_last, inputs)], step.attributes).permute(*_TO_FIRST)


def _sum(step: Step, x: Value) -> Value | None:
    """A bias's gradient."""
    given, (batch, channels, *sizes) = step.attributes, x.shape
    if not _is_last(x) or (given["outer"], given["inner"]) != (batch, numel(sizes)):
        return None
    if given["squares"] or step.outputs[0].size != channels:
        return None
    layout = {"outer": batch * numel(sizes), "inner": 1}
    return _applied(step.operator, [_last(x)], {**given, **layout})


def _convolution(step: Step, x: Value, w: Value, *bias: Value) -> Value | None:
    (y,), given = step.outputs, step.attributes
    shape = tuple(y.shape[axis] for axis in _TO_LAST)
    if _is_last(x) and _is_depthwise(step, x, y):
        return _depthwise(step, shape, _last(x), w, *bias).permute(*_TO_FIRST)
    if not given["transposed"] and _takes_patches(step, x, y):
        filters = _shared("Transpose", w, perm=_TO_LAST) if _is_last(x) else w
        rows = _product(step, _patches(x, w.shape[2:]), _flat(filters), *bias, transB=True)
        return rows.reshape(*shape).permute(*_TO_FIRST)
    if given["transposed"] and not bias and _is_wanted_last(y) and _tiles(step, y, x):
        patches = _product(step, _pixels(x), _flat(_shared("Transpose", w, perm=_TO_LAST)))
        patches = patches.reshape(x.shape[0], *x.shape[2:], *w.shape[2:], y.shape[1])
        return patches.swap(2, 3).reshape(*shape).permute(*_TO_FIRST)
    return None


def _weight_gradient(step: Step, x: Value, g: Value) -> Value | None:
    shape = step.outputs[0].shape
    if _is_last(x) and _is_depthwise(step, x, g):
        return _depthwise(step, shape, _last(x), _last(g))
    if not _takes_patches(step, x, g):
        return None
    rows = _product(step, _pixels(g), _patches(x, shape[2:]), transA=True)
    if _is_last(x):
        return rows.reshape(*(shape[axis] for axis in _TO_LAST)).permute(*_TO_FIRST)
    return rows.reshape(*shape)


def _is_depthwise(step: Step, x: Value, y: Value) -> bool:
    groups = step.attributes["group"]
    return bool(x.shape[1] == y.shape[1] == groups and typical(groups) >= _LEAST_GROUPS)


def _depthwise(step: Step, shape: Shape, *inputs: Value) -> Value:
    like = Value(shape, step.outputs[0].dtype)
    operator = kernel_giving(f"{step.operator.name}ChannelsLast", [like])
    return _applied(operator, inputs, step.attributes)


def _takes_patches(step: Step, x: Value, y: Value) -> bool:
    is_stem = typical(x.shape[1]) <= _COLOURS and min(step.attributes["strides"]) >= _COLOURS
    return (_is_last(x) or is_stem) and _tiles(step, x, y)


def _tiles(step: Step, image: Value, grid: Value) -> bool:
    """Whether the windows cover the image, each pixel once."""
    given, window = step.attributes, tuple(step.attributes["kernel_shape"])
    is_plain = given["group"] == 1 and not any(given["pads"]) and set(given["dilations"]) == {1}
    covered = tuple(count * size for count, size in zip(grid.shape[2:], window, strict=True))
    return is_plain and tuple(given["strides"]) == window and covered == image.shape[2:]


def _patches(x: Value, window: Shape) -> Value:
    """A row for each, whose elements keep the order that they are stored in."""
    (batch, channels, height, width), (tall, wide) = x.shape, window
    grid = height // tall, tall, width // wide, wide
    if _is_last(x):
        split, order = _shared("Reshape", _last(x), shape=(batch, *grid, channels)), (1, 3, 2, 4)
    else:
        split, order = _shared("Reshape", x, shape=(batch, channels, *grid)), (2, 4, 1, 3)
    moved = split if window == (1, 1) else _shared("Transpose", split, perm=(0, *order, 5))
    return moved.reshape(batch * grid[0] * grid[2], channels * tall * wide)


def _pixels(x: Value) -> Value:
    return _last(x).reshape(x.shape[0] * numel(x.shape[2:]), x.shape[1])


def _flat(filters: Value) -> Value:
    return filters.reshape(filters.shape[0], numel(filters.shape[1:]))


def _product(step: Step, *inputs: Value, transA: bool = False, transB: bool = False) -> Value:
    types = {name: step.attributes[name] for name in ("rounds", "narrow")}
    return _applied(NATIVE["Gemm"].kernel, inputs, {"transA": transA, "transB": transB, **types})


def _applied(operator: Operator, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
    return current_interpreter().apply(operator, inputs, attributes)[0]


_RULES: dict[str, Callable[..., Replacement]] = {
    **dict.fromkeys(("Add", "Mul", "Cast", "Relu", "ReluGrad", "Gelu", "GeluGrad"), _elementwise),
    "Transpose": _cancelled,
    "Sum": _sum,
    "Convolution": _convolution,
    "ConvolutionGradWeight": _weight_gradient,
}
