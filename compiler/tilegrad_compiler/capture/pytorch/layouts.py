"""The strides of eager code, by which `contiguous`, `reshape` and `to` alias or copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch import private

_MISJUDGED = frozenset(
    "_batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit_no_training "  # noqa: SIM905
    "binary_cross_entropy channel_shuffle copysign div.Scalar_mode div.Tensor_mode floor_divide "
    "heaviside ldexp logaddexp logaddexp2 logical_and logical_or logical_xor max_unpool2d "
    "max_unpool3d native_batch_norm native_dropout_backward nll_loss2d_forward reflection_pad2d "
    "reflection_pad3d replication_pad2d replication_pad3d special_xlog1py xlogy".split()
)
"""Operators whose fake results may lie otherwise than the CPU's, unless all inputs are plain."""


def laid_out_like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")


def fake_results(operator: private.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, overload = private.names_of(operator)
    try:
        fake = operator(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        is_empty = any(isinstance(x, Tensor) and not x.numel() for x in args)
        if not is_empty or isinstance(error, private.SHAPE_UNKNOWN) or "out" in kwargs:
            raise
        with private.without_dispatch_modes():  # fake kernels misjudge some empty tensors
            real = operator(*(_example(x, name) for x in args), **kwargs)
        return laid_out_like(real) if isinstance(real, Tensor) else tuple(map(laid_out_like, real))
    if name == "normal" and "out" not in kwargs:  # running it would use up the host's numbers
        return fake.contiguous()
    if not (name in _MISJUDGED or f"{name}.{overload}" in _MISJUDGED) or "out" in kwargs:
        return fake
    if all(x.is_contiguous() for x in args if isinstance(x, Tensor)):
        return fake
    with private.without_dispatch_modes():
        real = operator(*(_example(x, name) for x in args), **kwargs)
    if isinstance(fake, Tensor):
        return laid_out_like(real)
    return laid_out_like(real[0]), *fake[1:]


def _example(x: Any, operator: str) -> Any:
    """Ones can be divided by, and the only index that is always valid is zero."""
    if not isinstance(x, Tensor):
        return x
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    is_index = operator.startswith(("max_unpool", "nll_loss")) and not x.is_floating_point()
    return torch.full([max(span, 0)], not is_index, dtype=x.dtype).as_strided(x.shape, x.stride())
