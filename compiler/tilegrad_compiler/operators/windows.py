"""The geometry of a window that slides over the spatial axes, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import ge, sub

from tilegrad_compiler.core.dtypes import FLOAT64
from tilegrad_compiler.core.shapes import Dim, Shape, fixed, has_symbols, may_be_ordered, numel
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.operators.positions import positions, precomputed
from tilegrad_compiler.operators.table import require

Ints = tuple[int, ...]
_TOO_LARGE = "the kernel is larger than the padded input."


@dataclass(frozen=True)
class Windows:
    """The fields are ONNX's attributes: `pads` holds all the starts, then all the ends."""

    kernel_shape: Shape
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
    def spans(self) -> Shape:
        return tuple(
            (k - 1) * d + 1 for k, d in zip(self.kernel_shape, self.dilations, strict=True)
        )

    def padded(self, sizes: Shape) -> Shape:
        return tuple(n + a + b for n, a, b in zip(sizes, self.before, self.after, strict=True))

    def fitting(self, sizes: Shape) -> Windows:
        """For a function to call: the shape rules cannot ask this of a symbol."""
        self.counts(sizes)
        require(all(map(ge, self.padded(sizes), self.spans)), _TOO_LARGE)
        return self

    def counts(self, sizes: Shape) -> Shape:
        """How many windows fit along each axis."""
        require(len(sizes) == self.rank, f"the input must have {self.rank} spatial dimensions.")
        sides = list(zip(self.padded(sizes), self.spans, self.strides, strict=True))
        for size, span, stride in sides:
            require(may_be_ordered(span, size), _TOO_LARGE)
            is_positive = stride > 0 and may_be_ordered(1, span)
            require(is_positive, "strides and kernel sizes must be positive.")
        return tuple((size - span) // stride + 1 for size, span, stride in sides)

    def covered(self, counts: Shape) -> Shape:
        """The least sizes that have these many windows."""
        sides = zip(counts, self.strides, self.spans, self.before, self.after, strict=True)
        return tuple((n - 1) * stride + span - a - b for n, stride, span, a, b in sides)

    def with_last_window(self, sizes: Shape) -> Windows:
        """`ceil_mode` as more padding at the end, for one more window that starts in the input."""
        sides = zip(self.after, self.strides, self.spans, strict=True)
        most = [max(n, min(n + stride, fixed(span)) - 1) for n, stride, span in sides]
        windows = replace(self, pads=(*self.before, *most))
        if has_symbols(sizes):
            return windows
        unused = map(sub, sizes, windows.covered(windows.counts(sizes)))
        return replace(self, pads=(*self.before, *map(max, self.after, map(sub, most, unused))))

    def places(self, counts: Shape) -> list[Value]:
        """For each axis, the positions in the padded input as [windows, taps]."""
        return list(map(_places, counts, self.strides, self.kernel_shape, self.dilations))

    def taps(self, sizes: Shape, counts: Shape) -> Value:
        """Flat positions in the padded input, as [kernel elements, windows]."""
        return _taps(self, self.kernel_shape, sizes, counts)

    def columns(self, x: Value) -> Value:
        """The windows of a value, as [batch, channels, kernel elements, windows]."""
        sizes = x.shape[2:]
        flat = pad(x, self.before, self.after).reshape(*x.shape[:2], numel(self.padded(sizes)))
        return op.Gather(flat, self.taps(sizes, self.counts(sizes)), axis=2)

    def folded(self, columns: Value, sizes: Shape, counts: Shape) -> Value:
        """Adds up what `columns` would give, in planes of these sizes."""
        lead, padded, taps = columns.shape[:2], self.padded(sizes), self.taps(sizes, counts)
        y = op.GatherGrad(columns.reshape(*lead, *taps.shape), taps, axis=2, size=numel(padded))
        y = y.reshape(*lead, *padded)
        for axis, (start, size) in enumerate(zip(self.before, sizes, strict=True), 2):
            y = narrow(y, axis, start, start + size)
        return y

    @precomputed
    def shares(self, sizes: Shape, counted: Ints) -> Value:
        """How much of each window lies in the input, or in the `counted` part of its padding."""
        result = constant(1, FLOAT64)
        for axis, places in enumerate(self.places(self.counts(sizes))):
            start, (before, after) = self.before[axis], counted[axis :: self.rank]
            inside = (places >= start - before) & (places < sizes[axis] + start + after)
            result = result.reshape(*result.shape, 1) * inside.cast(FLOAT64).mean((1,), False)
        return result


@precomputed
def _places(count: Dim, stride: int, width: Dim, dilation: int) -> Value:
    return positions(count, 1) * stride + positions(width) * dilation


@precomputed
def _taps(windows: Windows, kernel_shape: Shape, sizes: Shape, counts: Shape) -> Value:
    return joined_places(windows.places(counts), windows.padded(sizes)).swap(0, 1)


def joined_places(per_axis: Sequence[Value], sizes: Shape) -> Value:
    """From [windows, taps] for each axis, the same for the flat plane."""
    flat = per_axis[0]
    for places, size in zip(per_axis[1:], sizes[1:], strict=True):
        (a, b), (c, d) = flat.shape, places.shape
        flat = (flat.reshape(a, 1, b, 1) * size + places.reshape(c, 1, d)).reshape(a * c, b * d)
    return flat
