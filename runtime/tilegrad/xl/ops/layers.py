"""The operations that a network's layers are made of."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilegrad.xl.errors import check
from tilegrad.xl.nodes import compute
from tilegrad.xl.tensor import Operand, Tensor, of_one_dtype, require_current
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions import activations, linear, normalization, pooling


def matmul(lhs: Operand, rhs: Operand) -> Tensor:
    """`lhs @ rhs`, with numpy's rules for vectors and batches."""
    return compute("matmul", linear.matmul, *of_one_dtype(lhs, rhs))


def softmax(t: Tensor, axis: int) -> Tensor:
    """`exp(t)`, scaled to add up to 1 along `axis`."""
    require_current(t)
    check(t.dtype.is_floating_point, f"softmax would round to 0 or 1 in {t}. Use `ops.cast`.")
    return compute("softmax", lambda x: activations.softmax(x, axis), t)


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    """Convolves, channels first. `padding` lists the amounts before each axis, then after."""
    require_current(t, weight)
    rank = weight.rank - 2
    strides, dilations = tuple(stride or [1] * rank), tuple(dilation or [1] * rank)
    pads = tuple(padding or [0] * 2 * rank)
    check(
        (len(strides), len(pads), len(dilations)) == (rank, 2 * rank, rank),
        f"This convolution needs {rank} strides, {2 * rank} paddings and {rank} dilations.",
    )
    geometry = {"strides": strides, "pads": pads, "dilations": dilations}
    convolve = partial(op.Conv, group=groups, kernel_shape=weight.shape[2:], **geometry)
    return compute("conv", convolve, *of_one_dtype(t, weight))


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalizes each row of a matrix, and then scales and shifts it."""
    require_current(t, weight, bias)
    check(t.rank == 2, f"layer_norm takes [rows, features], so reshape {t} first.")
    check(
        weight.nelms == bias.nelms == t.shape[1],
        f"{weight} and {bias} must have an element for each feature of {t}.",
    )

    def normalize(x: Value, scale: Value, shift: Value) -> Value:
        return normalization.native_layer_norm(x, t.shape[1:], scale, shift, eps)[0]

    return compute("layer_norm", normalize, t, weight, bias)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    *,
    dilation: Sequence[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest of each window, channels first. `stride` and `padding` are as for `conv`."""
    rank, windows = len(kernel_size), _windows(kernel_size, stride, padding)
    return compute(
        "max_pool", lambda x: pooling.max_pool(rank, x, *windows, dilation or 1, ceil_mode)[0], t
    )


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window, in which padding does not count."""
    rank, windows = len(kernel_size), _windows(kernel_size, stride, padding)
    return compute(
        "average_pool", lambda x: pooling.avg_pool(rank, x, *windows, ceil_mode, False), t
    )


def _windows(
    sizes: Sequence[int], stride: Sequence[int] | None, padding: Sequence[int] | None
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    rank = len(sizes)
    pads = tuple(padding or [0] * 2 * rank)
    check(pads[:rank] == pads[rank:], f"Pooling needs {rank} paddings twice over, not {pads}.")
    return tuple(sizes), tuple(stride or [1] * rank), pads[:rank]
