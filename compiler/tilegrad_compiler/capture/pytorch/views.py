"""What a view shows of the tensor that it is taken from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.registry import Function
from tilegrad_compiler.functions.scattering import take
from tilegrad_compiler.functions.windows import strided_places
from tilegrad_compiler.operators.host import HostFunction, call_host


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
        places = places_in(x, *args, **kwargs)
        if np.array_equal(places.ravel(), np.arange(x.numel())) and places.shape == x.shape:
            return op.Identity  # new strides for sizes of 1, as PyTorch's own operators ask
        recorder.reads_offsets |= len(args) > 2 and args[2] is not None
        return lambda whole: take(whole, constant(places))
    if name == "resize" and np.prod(args[0]) == x.numel() and x.is_contiguous():
        return lambda whole: whole.reshape(*args[0])
    if function is None:
        raise UnsupportedError("")
    return lambda whole: function.body(whole, *args, **kwargs)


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
    own = strided_places(x.shape, x.stride(), int(x.storage_offset())).ravel()
    offset = int(x.storage_offset()) if storage_offset is None else storage_offset
    wanted = strided_places(size, stride, offset)
    table = np.full(max(own.max(initial=0), wanted.max(initial=0)) + 1, -1)
    table[own] = np.arange(own.size)
    if (places := np.asarray(table[wanted])).min(initial=0) < 0:
        raise UnsupportedError("reaching outside the tensor that it is given")
    return places
