"""Calls that PyTorch's fake tensors refuse, and that eager code or PopTorch takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.core.conventions import as_on_ipu

Arguments = tuple[Sequence[Any], dict[str, Any]]

_MASKS = {torch.where: (0, "condition"), Tensor.where: (1, "condition")}
_MASKS_ON_IPU = dict.fromkeys(
    (torch.masked_fill, Tensor.masked_fill, Tensor.masked_fill_), (1, "mask")
)
_PRODUCTS = {
    *(getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
    *(getattr(x, name) for x in (torch, Tensor) for name in ("addmm", "bmm", "matmul", "mm")),
}


def acceptable(
    recorder: StandIns, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
    """The arguments, with a mask of bytes as truths, and float16 beside float32 as float32."""
    place = _MASKS.get(func) or (_MASKS_ON_IPU.get(func) if as_on_ipu.get() else None)
    if place and place[1] in kwargs:
        return args, kwargs | {place[1]: _as_truths(kwargs[place[1]])}
    if place:
        return [_as_truths(x) if i == place[0] else x for i, x in enumerate(args)], kwargs
    if func in _PRODUCTS and as_on_ipu.get() and not torch.is_autocast_enabled("cpu"):
        recorder.each_tensor((args, kwargs), (tensors := list[Tensor]()).append)
        if {x.dtype for x in tensors} == {torch.float16, torch.float32} and "out" not in kwargs:
            args, kwargs = recorder.each_tensor((args, kwargs), Tensor.float)
    return args, kwargs


def _as_truths(mask: Any) -> Any:
    return mask.bool() if isinstance(mask, Tensor) and mask.dtype == torch.uint8 else mask


def bincount(
    func: Callable[..., Tensor],
    recorder: StandIns,
    input: Tensor,
    weights: Tensor | None = None,
    minlength: int = 0,
) -> Tensor:
    """Where no size can come from data, `minlength` is the size, and a larger value is an error."""
    if recorder.reader.may_read or not (as_on_ipu.get() and minlength):
        return func(input, weights, minlength)
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    counts = torch.ones_like(input, dtype=torch.int64) if weights is None else weights.detach()
    return counts.new_zeros(minlength).index_add(0, input.long(), counts)
