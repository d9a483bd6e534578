"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import ones, zeros
from tilegrad.eager._ops.registry import integers
from tilegrad.eager.nn import functional as F
from tilegrad.eager.nn import init
from tilegrad.eager.nn._linear import Weighted
from tilegrad_compiler.errors import InvalidValueError

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]


class _Norm(Weighted):
    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            init.constant_(parameter, float(name == "weight"))


class _RunningNorm(_Norm):
    _ranks: ClassVar[tuple[int, int]]
    _shown = "num_features eps momentum affine track_running_stats"
    _is_batch_norm: ClassVar[bool]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool | None = None,
        track_running_stats: bool | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        """`affine` and `track_running_stats` are on for batch norms, and off for instance norms."""
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = (
            self._is_batch_norm if flag is None else flag for flag in (affine, track_running_stats)
        )
        statistics = {
            "running_mean": zeros(num_features, dtype=dtype),
            "running_var": ones(num_features, dtype=dtype),
            "num_batches_tracked": zeros((), dtype="int64"),
        }
        for name, start in statistics.items():
            self.register_buffer(name, start if self.track_running_stats else None)
        shape = (num_features,) if self.affine else None
        self._add_weights(device, dtype, weight=shape, bias=shape)

    def reset_running_stats(self) -> None:
        """Forgets the batches seen so far."""
        for name, buffer in self.named_buffers(recurse=False):
            buffer.fill_(name == "running_var")

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check(self, x: Tensor) -> None:
        if x.ndim not in self._ranks:
            expected = " or ".join(f"{rank}D" for rank in sorted(set(self._ranks)))
            raise InvalidValueError(f"expected {expected} input (got {x.ndim}D input)")


class _BatchNorm(_RunningNorm):
    _is_batch_norm = True

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        momentum: Any = self.momentum or 0.0
        statistics = self.running_mean, self.running_var
        if self.training and not self.track_running_stats:
            statistics = None, None
        elif self.training:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / self.num_batches_tracked.double()
        training = self.training or statistics[0] is None
        return F.batch_norm(
            input, *statistics, self.weight, self.bias, training, momentum, self.eps
        )


class _InstanceNorm(_RunningNorm):
    _is_batch_norm = False

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        x = input if input.ndim == self._ranks[1] else input.unsqueeze(0)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        own_statistics = self.training or not self.track_running_stats
        y = F.instance_norm(x, *tensors, own_statistics, self.momentum or 0.0, self.eps)
        return y if x is input else y.squeeze(0)


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of [batch, channels] or [batch, channels, length] over the batch."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of [batch, channels, height, width] over the batch."""

    _ranks = (4, 4)


class BatchNorm3d(_BatchNorm):
    """Normalizes each channel of [batch, channels, depth, height, width] over the batch."""

    _ranks = (5, 5)


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each sample over its length."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each sample over its height and width."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalizes each channel of each sample over its depth, height and width."""

    _ranks = (4, 5)


class LayerNorm(_Norm):
    """Normalizes over the last dimensions, and then scales and shifts."""

    _shown = "normalized_shape eps elementwise_affine"

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = integers([normalized_shape])
        self.eps, self.elementwise_affine = eps, elementwise_affine
        shape = self.normalized_shape if elementwise_affine else None
        self._add_weights(device, dtype, weight=shape, bias=shape if bias else None)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides by the root mean square of the last dimensions, and then scales."""

    _shown = "normalized_shape eps elementwise_affine"

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = integers([normalized_shape])
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._add_weights(
            device, dtype, weight=self.normalized_shape if elementwise_affine else None
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Normalizes each group of channels of each sample, and then scales and shifts."""

    _shown = "num_groups num_channels eps affine"

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if num_channels % num_groups:
            raise InvalidValueError("num_channels must be divisible by num_groups")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        shape = (num_channels,) if affine else None
        self._add_weights(device, dtype, weight=shape, bias=shape)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
