"""What a trace may leave to the run: sizes of arguments, and what only the data can tell."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tilegrad_compiler.core.assumptions import Assumptions
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import Dim, Shape, Symbol, numel
from tilegrad_compiler.core.symbols import evaluated

if TYPE_CHECKING:
    from tilegrad_compiler.capture.examples import Compute


@dataclass
class Freedom:
    """By default there is none, as on an IPU."""

    sizes: Mapping[int, Mapping[int, str]] = field(default_factory=dict)
    """For the call's tensors, by position: the free axes, each with the name of its unknown."""
    data: bool = False
    """Whether sizes made from data, and what `item` gives, stay symbols."""
    reads: bool = False
    """Whether Python may get a tensor's value, which the program then checks."""
    largest: Mapping[str, int] = field(default_factory=dict)
    """What the unknowns have been at most."""
    random_state: Callable[[], NDArray] | None = None
    counts: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that are integers and become symbols, each with a host tensor that holds it."""
    compute: Compute | None = None
    """For values that must be just those of a back end."""
    updates: bool = True
    """Whether to go on to an optimizer's own `step`."""

    has_used_data: bool = field(default=False, init=False)
    take_back: Callable[[], bool] = field(default=lambda: True, init=False)
    """Undoes the trace's draws. False if it has used up something, so that none can follow it."""


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: Dim = 0

    def fits(self, shape: Sequence[int], strides: Sequence[int], sizes: dict[str, int]) -> bool:
        """Whether a tensor has this layout. `sizes` gains the unknowns that it lacks."""
        if len(shape) != len(self.shape):
            return False
        ours, theirs = (*self.shape, *self.strides), (*shape, *strides)
        for dim, number in zip(ours, theirs, strict=True):
            if isinstance(dim, Symbol) and dim.text.isidentifier():
                sizes.setdefault(dim.text, max(number, 1))
        matter = [True] * len(shape) + [size > 1 for size in shape]
        rows = zip(ours, theirs, matter, strict=True)
        return all(evaluated(dim, sizes) == number for dim, number, matters in rows if matters)


def free_layout(
    shape: Sequence[int], strides: Sequence[int], names: Mapping[int, str], assumptions: Assumptions
) -> Layout:
    """A stride with a gap, as a slice of a padded batch has, is an unknown of its own."""
    dims = tuple(assumptions.size(n, names[i]) if i in names else n for i, n in enumerate(shape))
    found: dict[int, Dim] = {}
    extent, reach = 1, dims[:0]
    for axis in inner_to_outer(shape, strides):
        if shape[axis] > 1 and not strides[axis]:
            found[axis] = 0
            continue
        if shape[axis] > 1 and strides[axis] != extent:
            extent, reach = (
                strides[axis],
                (assumptions.size(strides[axis], f"stride{len(assumptions.unknowns)}"),),
            )
        found[axis] = numel(reach)
        extent, reach = extent * shape[axis], (*reach, dims[axis])
    return Layout(dims, tuple(found[axis] for axis in range(len(shape))))


def dense_layout(dims: Shape, shape: Sequence[int], strides: Sequence[int]) -> Layout:
    """In the order of an example."""
    order = inner_to_outer(shape, strides)
    inside = ([dims[i] for i in order[: order.index(axis)]] for axis in range(len(dims)))
    return Layout(dims, tuple(map(numel, inside)))


def plain_layout(dims: Shape) -> Layout:
    return Layout(dims, tuple(numel(dims[axis + 1 :]) for axis in range(len(dims))))


def inner_to_outer(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The stride of a size of 1 says nothing, so the plain order is preferred."""
    axes = list(reversed(range(len(shape))))
    telling = [strides[axis] for axis in axes if shape[axis] > 1 and strides[axis]]
    if telling == sorted(telling) or 0 in shape:
        return axes
    return sorted(axes, key=lambda axis: (strides[axis], shape[axis] > 1))


def dense_order(layout: Layout) -> list[int] | None:
    """Its axes from the inside, if it is known to have no gaps."""
    (shape, strides, _), extent = layout, numel(())
    order, waiting = list[int](), list(reversed(range(len(shape))))
    while waiting:
        if (
            axis := next((i for i in waiting if shape[i] == 1 or strides[i] == extent), None)
        ) is None:
            return None
        extent = extent * shape[axis]
        order.append(waiting.pop(waiting.index(axis)))
    return order
