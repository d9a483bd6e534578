"""What a view shows of the tensor that it is taken from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.freedom import Layout, dense_order
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.numbers import dim_of, sym_int
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import is_symbolic, laid_out, layout_of
from tilegrad_compiler.capture.strides import layout_after
from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.core.shapes import Dim, axis_of, fixed, fixed_shape, replaced
from tilegrad_compiler.core.values import Step, Value, constant, current_interpreter, op
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.functions.registry import Function
from tilegrad_compiler.functions.scattering import take
from tilegrad_compiler.functions.windows import strided_places
from tilegrad_compiler.operators.host import HostFunction, call_host
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.positions import positions


def view_of(
    recorder: StandIns,
    operator: private.OpOverload,
    function: Function | None,
    x: torch.Tensor,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Callable[[Value], Any]:
    name = private.names_of(operator)[0].removesuffix("_")
    if name == "detach":
        return op.Identity
    if name == "as_strided":
        if is_symbolic(x) and (shape := tuple(args[0])) == layout_of(x).shape:
            kept = zip(shape, args[1], layout_of(x).strides, strict=True)
            if args[2:] in ([], [None]) and all(n == 1 or a == b for n, a, b in kept):
                return op.Identity
        if is_symbolic(x) and (order := dense_order(layout_of(x))) is not None:
            recorder.reads_offsets |= args[2:] not in ([], [None])
            return partial(_strided, layout_of(x).offset, order, *args)
        places = places_in(x, *args, **kwargs)
        if np.array_equal(places.ravel(), np.arange(int(x.numel()))) and places.shape == x.shape:
            return op.Identity  # new strides for sizes of 1, as PyTorch's own operators ask
        recorder.reads_offsets |= len(args) > 2 and args[2] is not None
        return lambda whole: take(whole, constant(places))
    if name == "resize" and np.prod(args[0]) == x.numel() and x.is_contiguous():
        return lambda whole: whole.reshape(*args[0])
    if function is None:
        raise UnsupportedError("")
    return lambda whole: function.body(whole, *args, **kwargs)


def _strided(own_offset: Dim, order: Sequence[int], *arguments: Any) -> Value:
    """`as_strided`, of a tensor that has no gaps when its axes are in this order."""
    size, strides, *offset, whole = arguments
    start = constant(0 if offset in ([], [None]) else offset[0] - own_offset, INT64)
    steps = (positions(n, len(size) - i - 1) * strides[i] for i, n in enumerate(size))
    return take(whole.permute(*reversed(order)), without_wraparound(sum(steps, start), whole.size))


def layouts_of_views(
    operator: private.OpOverload,
    args: Sequence[Any],
    whole: Value,
    steps: Sequence[Step],
    views: Sequence[Value],
) -> list[Layout]:
    """For symbolic sizes. `steps` have made `views` of `whole`."""
    (_, strides, offset) = first = layout_of(args[0])
    name, found = private.names_of(operator)[0].removesuffix("_"), {whole: first}
    if name == "as_strided":
        start = offset if len(args) < 4 or args[3] is None else dim_of(args[3])
        return [Layout(views[0].shape, tuple(map(dim_of, args[2])), start)]
    if name == "select" and isinstance(args[2], torch.SymInt):
        axis, index = axis_of(args[1], len(strides)), dim_of(args[2])
        offset = offset + index % first.shape[axis] * strides[axis]
        return [Layout(views[0].shape, replaced(strides, axis), offset)]
    if name == "unfold" and strides:
        axis = axis_of(args[1], len(strides))
        strides = (*replaced(strides, axis, strides[axis] * args[3]), strides[axis])
        return [Layout(views[0].shape, strides, offset)]
    if name == "diagonal":
        shift, *pair = list(args[1:]) + [0, 0, 1][len(args) - 1 :]
        rows, columns = (axis_of(dim, len(strides)) for dim in pair)
        others = [stride for axis, stride in enumerate(strides) if axis not in (rows, columns)]
        offset = offset + abs(shift) * strides[columns if shift > 0 else rows]
        return [Layout(views[0].shape, (*others, strides[rows] + strides[columns]), offset)]
    for step in steps:
        if step.inputs[0] in found and (layout := layout_after(step, found[step.inputs[0]])):
            found[step.outputs[0]] = layout
    if not all(view in found for view in views):
        raise Error(f"{operator.name()} needs fixed sizes.")
    return [found[view] for view in views]


def viewed(
    operator: private.OpOverload, x: torch.Tensor, layouts: Sequence[Layout]
) -> list[torch.Tensor]:
    if torch.Tag.inplace_view not in operator.tags:
        return [laid_out(layout, x.dtype, x) for layout in layouts]
    shape, strides, offset = layouts[0]
    private.restride(x, [*map(sym_int, shape)], [*map(sym_int, strides)], sym_int(offset))
    return [x]


def bits_of(parent: Alias, like: Value) -> Alias:
    """`view(dtype)`, which has no gradient."""
    view, old = partial(_bit_cast, like), parent.read()
    return Alias(view(old), parent, view, detached=True, inverse=partial(_bit_cast, old))


def _bit_cast(like: Value, x: Value) -> Value:
    """ONNX cannot say this, and arithmetic would lose the bits of a NaN. So the host does it."""

    def cast(array: NDArray) -> list[NDArray]:
        return [array.ravel().view(like.dtype).reshape(fixed_shape(like.shape))]

    if x.dtype == like.dtype:
        return op.StopGradient(x)
    if (known := current_interpreter().known(x)) is not None:
        return op.Identity(constant(cast(known)[0]))
    function = HostFunction(f"view({like.dtype.name})", cast, [Value(like.shape, like.dtype)])
    return op.StopGradient(call_host(function, op.StopGradient(x))[0])


def places_in(
    x: torch.Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> NDArray:
    """Turns positions in the storage into positions among the elements of `x`."""
    shape, strides, start = layout_of(x)
    own = strided_places(fixed_shape(shape), fixed_shape(strides), fixed(start)).ravel()
    offset = fixed(start if storage_offset is None else storage_offset)
    wanted = strided_places(fixed_shape(size), fixed_shape(stride), offset)
    table = np.full(max(own.max(initial=0), wanted.max(initial=0)) + 1, -1)
    table[own] = np.arange(own.size)
    if (places := np.asarray(table[wanted])).min(initial=0) < 0:
        raise UnsupportedError("reaching outside the tensor that it is given")
    return places
