"""Layers that multiply by a weight, or look one up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import zeros
from tilegrad.eager.nn import functional as F
from tilegrad.eager.nn import init
from tilegrad.eager.nn._module import Module
from tilegrad.eager.nn._parameter import Parameter
from tilegrad.eager.nn.functional._layers import padding_row
from tilegrad.eager.nn.functional._spatial import margins
from tilegrad_compiler.errors import InvalidValueError
from tilegrad_compiler.functions.convolution import Sizes, per_axis

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "Linear",
    "PReLU",
]


class Weighted(Module):
    """A layer with a `weight` and a `bias`, either of which may be None."""

    weight: Any
    bias: Any
    _shown: ClassVar[str] = ""

    def _add_weights(self, device: Any, dtype: Any, **shapes: Sequence[int] | None) -> None:
        for name, shape in shapes.items():
            data = None if shape is None else zeros(shape, device=device, dtype=dtype)
            self.register_parameter(name, None if data is None else Parameter(data))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Gives the weights new starting values, by PyTorch's rule for this layer."""
        bound = 1 / math.sqrt(max(math.prod(self.weight.shape[1:]), 1))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        shown = [f"{name}={getattr(self, name)!r}" for name in self._shown.split()]
        has_bias = [f"bias={self.bias is not None}"] if "bias" in self._parameters else []
        return ", ".join(shown + has_bias)


class Linear(Weighted):
    """`input @ weight.T + bias`."""

    _shown = "in_features out_features"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        shape = (out_features, in_features)
        self._add_weights(device, dtype, weight=shape, bias=shape[:1] if bias else None)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class _Convolution(Weighted):
    _rank: ClassVar[int]
    _shown = "in_channels out_channels kernel_size stride padding dilation groups"
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if in_channels % groups or out_channels % groups:
            raise InvalidValueError("in_channels and out_channels must be divisible by groups")
        others = () if self.transposed else ("reflect", "replicate", "circular")
        if padding_mode not in ("zeros", *others):
            raise InvalidValueError(f"{type(self).__name__} has no padding_mode {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = (
            per_axis(sizes, self._rank) for sizes in (kernel_size, stride, dilation)
        )
        self.padding = padding if isinstance(padding, str) else per_axis(padding, self._rank)
        self.padding_mode = padding_mode
        rows, columns = (out_channels, in_channels)[:: -1 if self.transposed else 1]
        shape = (rows, columns // groups, *self.kernel_size)
        self._add_weights(device, dtype, weight=shape, bias=(out_channels,) if bias else None)

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            sides = margins(padding, self.kernel_size, self.stride, self.dilation)
            input, padding = F.pad(input, sides, self.padding_mode), "valid"
        convolve: Callable[..., Tensor] = getattr(F, f"conv{self._rank}d")
        geometry = self.stride, padding, self.dilation, self.groups
        return convolve(input, self.weight, self.bias, *geometry)


class _TransposedConvolution(_Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.output_padding = per_axis(output_padding, self._rank)

    def forward(self, input: Tensor) -> Tensor:
        convolve: Callable[..., Tensor] = getattr(F, f"conv_transpose{self._rank}d")
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve(input, self.weight, self.bias, *geometry)


class Conv1d(_Convolution):
    """A convolution over [batch, channels, length]."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution over [batch, channels, height, width]."""

    _rank = 2


class Conv3d(_Convolution):
    """A convolution over [batch, channels, depth, height, width]."""

    _rank = 3


class ConvTranspose1d(_TransposedConvolution):
    """The transpose of `Conv1d`, whose stride enlarges its input."""

    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """The transpose of `Conv2d`, whose stride enlarges its input."""

    _rank = 2


class ConvTranspose3d(_TransposedConvolution):
    """The transpose of `Conv3d`, whose stride enlarges its input."""

    _rank = 3


class Embedding(Weighted):
    """A table with a row for each index. The row `padding_idx` gets no gradient."""

    _shown = "num_embeddings embedding_dim padding_idx"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._add_weights(device, dtype, weight=(num_embeddings, embedding_dim))

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """A layer on the storage of this table, which by default is frozen."""
        layer = cls(embeddings.size(0), embeddings.size(1), **options)
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *options)


class PReLU(Weighted):
    """A leaky ReLU that learns its slope, or one for each channel."""

    _shown = "num_parameters"

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self._add_weights(device, dtype, weight=(num_parameters,))

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)
