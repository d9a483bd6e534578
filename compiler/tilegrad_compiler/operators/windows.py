"""The geometry of a window that slides over the spatial axes, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.operators.layout import pad
from tilegrad_compiler.operators.table import require

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Windows:
    """The fields are ONNX's attributes: `pads` holds all the starts, then all the ends."""

    kernel_shape: Ints
    strides: Ints
    pads: Ints
    dilations: Ints

    @property
    def rank(self) -> int:
        return len(self.kernel_shape)

    @property
    def before(self) -> Ints:
        return self.pads[: self.rank]

    @property
    def after(self) -> Ints:
        return self.pads[self.rank :]

    @property
    def spans(self) -> Ints:
        return tuple(
            (k - 1) * d + 1 for k, d in zip(self.kernel_shape, self.dilations, strict=True)
        )

    def padded(self, sizes: Ints) -> Ints:
        return tuple(map(sum, zip(sizes, self.before, self.after, strict=True)))

    def _room(self, sizes: Ints) -> Iterator[tuple[int, int]]:
        require(len(sizes) == self.rank, f"the input must have {self.rank} spatial dimensions.")
        for size, span, stride in zip(self.padded(sizes), self.spans, self.strides, strict=True):
            require(size >= span, "the kernel is larger than the padded input.")
            require(stride > 0 and span > 0, "strides and kernel sizes must be positive.")
            yield divmod(size - span, stride)

    def counts(self, sizes: Ints) -> Ints:
        """How many windows fit along each axis."""
        return tuple(steps + 1 for steps, _ in self._room(sizes))

    def leftovers(self, sizes: Ints) -> Ints:
        """How many elements lie beyond the last window."""
        return tuple(rest for _, rest in self._room(sizes))

    def view(self, x: NDArray, fill: float = 0) -> NDArray:
        """The windows of an array, as [..., *counts, *kernel_shape]."""
        widths = [(0, 0)] * (x.ndim - self.rank) + list(zip(self.before, self.after, strict=True))
        padded = np.pad(x, widths, constant_values=fill)
        axes = tuple(range(-self.rank, 0))
        every = np.lib.stride_tricks.sliding_window_view(padded, self.spans, axes)
        steps: list[Any] = [slice(None, None, step) for step in (*self.strides, *self.dilations)]
        return np.asarray(every[(..., *steps)])

    def taps(self, sizes: Ints) -> NDArray:
        """Flat positions in the padded input, as [kernel elements, windows]."""
        padded = self.padded(sizes)
        unpadded = Windows(self.kernel_shape, self.strides, (0,) * len(self.pads), self.dilations)
        positions = unpadded.view(np.arange(np.prod(padded)).reshape(padded))
        return np.ascontiguousarray(positions.reshape(-1, np.prod(self.kernel_shape)).T)

    def columns(self, x: Value, sizes: Ints, fill: float = 0) -> Value:
        """The windows of a value, as [batch, channels, kernel elements, windows]."""
        flat = pad(x, self.before, self.after, fill)
        flat = flat.reshape(*x.shape[:2], int(np.prod(self.padded(sizes))))
        return op.Gather(flat, self.taps(sizes), axis=2)
