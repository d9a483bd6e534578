"""Calls that PyTorch itself cannot make with symbolic sizes, or only by fixing them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.numbers import SYMBOLIC, sym_int
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import is_symbolic, layout_of
from tilegrad_compiler.core.shapes import broadcast

_INDEX_TYPES = torch.int64, torch.int32


def with_numbers(recorder: StandIns, index: Any) -> Any:
    """PyTorch would read a scalar tensor in an index, in a way that fixes it."""
    if type(index) is tuple:
        return tuple(with_numbers(recorder, part) for part in index)
    if type(index) is slice:
        return slice(*with_numbers(recorder, (index.start, index.stop, index.step)))
    is_scalar = type(index) is private.FakeTensor and not index.ndim
    return recorder.scalar(index) if is_scalar and index.dtype in _INDEX_TYPES else index


def selecting(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """A view at the positions of an index that are symbols, and the rest of the index."""
    parts = list(index) if type(index) is tuple else [index]
    if not any(type(part) is torch.SymInt for part in parts):
        return x, index
    widths = list(map(_axes_taken, parts))
    widths = [
        x.ndim - sum(widths) if part is ... else n for part, n in zip(parts, widths, strict=True)
    ]
    for i in reversed(range(len(parts))):
        if type(parts[i]) is torch.SymInt:
            x = x.select(sum(widths[:i]), parts.pop(i))
    return x, tuple(parts)


def _axes_taken(part: Any) -> int:
    if part is None or part is ... or type(part) is bool:
        return 0
    part = torch.as_tensor(part) if isinstance(part, (list, tuple, np.ndarray)) else part
    return part.ndim if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) else 1


def _maybe_copy(recorder: StandIns, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, x = func(*args, **kwargs), args[0] if args else kwargs["input"]
    source, copy = recorder.alias_of(x).root, recorder.alias_of(result).root
    if source is not copy and result.dtype == x.dtype and not kwargs.get("copy"):
        recorder.copies.add(source, copy, layout_of(x))
    return result


def _from_numbers(recorder: StandIns, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    *owner, data = args if func is Tensor.new_tensor else args[:1]
    if isinstance(data, Tensor) or not is_symbolic(data):
        return func(*args, **kwargs)

    def stand_in(node: Any) -> Any:
        if isinstance(node, (tuple, list)):
            return list(map(stand_in, node))
        return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(node), node)

    def filled(node: Any) -> Tensor:
        if isinstance(node, (tuple, list)):
            return torch.stack(list(map(filled, node)))
        if type(node) in SYMBOLIC:
            node = recorder.stand_in(recorder.read(node))
        return torch.as_tensor(node, dtype=like.dtype).detach().clone()

    like = func(*owner, stand_in(data), *args[len(owner) + 1 :], **kwargs)
    return filled(data).requires_grad_(like.requires_grad)


def _upsampled(_: StandIns, func: Any, x: Tensor, size: Any, /, *rest: Any) -> Any:
    *flags, scales = rest
    if size is None:
        size = [math.floor(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    exact = getattr(torch.ops.aten, func.__name__).default
    return exact(x, size, *flags, *scales or ())


def _by_pytorchs_python(_: StandIns, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with private.with_python_operators():
        return func(*args, **kwargs)


def _common_shape(*tensors: Tensor) -> list[Any]:
    return list(map(sym_int, broadcast(*(layout_of(x).shape for x in tensors))))


def _broadcast(_: StandIns, func: Any, *tensors: Any) -> tuple[Tensor, ...]:
    operands = tensors if isinstance(tensors[0], Tensor) else tensors[0]
    return tuple(x.expand(_common_shape(*operands)) for x in operands)


def _taken_along(
    _: StandIns, func: Any, input: Tensor, indices: Tensor, dim: int | None = None
) -> Tensor:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    others = _common_shape(input.narrow(dim, 0, 1), indices.narrow(dim, 0, 1))
    x, places = (y.expand(*others[:dim], -1, *others[dim:][1:]) for y in (input, indices))
    return x.gather(dim, places.where(places >= 0, places + x.shape[dim]))


_COPYING: Sequence[Any] = [
    *(Tensor.contiguous, Tensor.to, Tensor.reshape_as),
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("reshape", "flatten", "ravel")
    ),
]
WITH_SYMBOLS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_COPYING, _maybe_copy),
    **dict.fromkeys((torch.tensor, torch.as_tensor, Tensor.new_tensor), _from_numbers),
    **dict.fromkeys((torch.lstm_cell, torch.gru_cell), _by_pytorchs_python),
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _taken_along),
    torch.broadcast_tensors: _broadcast,
    **dict.fromkeys(private.UPSAMPLERS, _upsampled),
}
