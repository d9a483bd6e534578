"""Convolution, pooling, padding and resizing, with or without a batch dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilegrad.eager._core.dispatch import aten, aten_all, call
from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.errors import InvalidValueError, UnsupportedError
from tilegrad_compiler.functions import pooling
from tilegrad_compiler.functions.convolution import Sizes, dims_per_axis, per_axis
from tilegrad_compiler.operators.table import require

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "interpolate",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "pad",
]


def _convolve(rank: int, x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    require(weight.ndim == rank + 2, f"Expected a {rank + 2}-D weight, but got {weight.shape}.")
    require(x.ndim - rank in (1, 2), f"Expected {rank + 1} or {rank + 2} dimensions: {x.shape}.")
    if x.ndim == weight.ndim:
        return aten("convolution", x, weight, *args)
    return aten("convolution", x.unsqueeze(0), weight, *args).squeeze(0)


def margins(
    padding: Sizes | str, kernel: Sequence[int], stride: Sizes, dilation: Sizes
) -> list[int]:
    """A convolution's padding, in the order that `pad` takes."""
    rank = len(kernel)
    if padding == "same":
        require(max(per_axis(stride, rank)) == 1, "padding='same' needs a stride of 1.")
        totals = [
            (size - 1) * gap for size, gap in zip(kernel, per_axis(dilation, rank), strict=True)
        ]
    elif isinstance(padding, str):
        require(padding == "valid", f"padding must be 'same' or 'valid', not {padding!r}.")
        totals = [0] * rank
    else:
        totals = [2 * margin for margin in per_axis(padding, rank)]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def _convolution(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        sides = margins(padding, weight.shape[-rank:], stride, dilation)
        if sides[::2] != sides[1::2]:
            input, sides = pad(input, sides), [0, 0]
        return _convolve(rank, input, weight, bias, stride, sides[::-2], dilation, False, 0, groups)

    return conv


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        geometry = stride, padding, dilation, True, output_padding
        return _convolve(rank, input, weight, bias, *geometry, groups)

    return conv_transpose


def _max_pooling(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        geometry = kernel_size, stride or (), padding, dilation, ceil_mode
        results = call(f"max_pool{rank}d", pooling.max_pool, rank, input, *geometry)
        return tuple(results) if return_indices else results[0]

    return max_pool


def _average_pooling(rank: int) -> Callable[..., Any]:
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        geometry = kernel_size, stride or (), padding, ceil_mode
        counting = count_include_pad, divisor_override
        return call(f"avg_pool{rank}d", pooling.avg_pool, rank, input, *geometry, *counting)[0]

    return avg_pool


def _scaled(size: int, scale: float) -> int:
    """A whole scale leaves a free size free."""
    return size * int(scale) if scale % 1 == 0 else math.floor(size * scale)


def _output_size(x: Tensor, size: Any, rank: int) -> list[Any]:
    """None keeps a dimension as it is."""
    require(x.ndim - rank in (1, 2), f"Expected {rank + 1} or {rank + 2} dimensions: {x.shape}.")
    pairs = zip(dims_per_axis(size, rank), x.shape[-rank:], strict=True)
    return [old if new is None else new for new, old in pairs]


def _adaptive_pooling(rank: int) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
        return aten("_adaptive_avg_pool2d", input, _output_size(input, output_size, rank))

    return adaptive_avg_pool


def _by_rank(make: Callable[[int], Any], meaning: str) -> Iterator[Callable[..., Any]]:
    for rank in (1, 2, 3):
        function = make(rank)
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
        function.__doc__ = meaning.format(f"{rank}-D")
        yield function


conv1d, conv2d, conv3d = _by_rank(
    _convolution, "A {} convolution, with a weight [out, in / groups, *kernel]."
)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _by_rank(
    _transposed_convolution,
    "The transpose of a {} convolution, with a weight [in, out / groups, *kernel].",
)
max_pool1d, max_pool2d, max_pool3d = _by_rank(
    _max_pooling, "The largest element of each {} window."
)
avg_pool1d, avg_pool2d, avg_pool3d = _by_rank(_average_pooling, "The mean of each {} window.")
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _by_rank(
    _adaptive_pooling, "The means of the {} windows that give `output_size`."
)


def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """The largest element of each of the 2-D windows that give `output_size`."""
    results = aten_all("adaptive_max_pool2d", input, _output_size(input, output_size, 2))
    return tuple(results) if return_indices else results[0]


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pads by the amounts before and after each dimension, which start with the last."""
    return aten("pad", input, tuple(pad), mode, value)


_LINEAR_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resizes the dimensions after the channels, to `size` or by `scale_factor`."""
    rank = input.ndim - 2
    if (size is None) == (scale_factor is None):
        raise InvalidValueError("exactly one of size and scale_factor must be given")
    if rank not in (1, 2, 3) or (mode != "nearest" and _LINEAR_MODES.get(mode) != rank):
        raise UnsupportedError(f"interpolate has no mode {mode!r} for {input.ndim} dimensions.")
    scales: Any = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    if size is None:
        size = [_scaled(*pair) for pair in zip(input.shape[2:], scales, strict=True)]
    corners = [] if mode == "nearest" else [bool(align_corners)]
    return aten(f"upsample_{mode}{rank}d", input, dims_per_axis(size, rank), *corners, *scales)
