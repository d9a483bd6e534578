"""The strides of a view whose sizes are symbols, which follow from the steps that make it."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.freedom import Layout
from tilegrad_compiler.core.shapes import Dim, Shape, agree, equal, numel, replaced
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.gradient_flow import PASSING


def layout_after(step: Step, before: Layout) -> Layout | None:
    """None if the step is not one that strides can express."""
    (old, strides, offset), shape, settings = before, step.outputs[0].shape, step.attributes
    match step.operator.name:
        case "Reshape":
            strides = _regrouped(before, shape)
        case "Transpose":
            strides = tuple(strides[axis] for axis in settings["perm"])
        case "Expand":
            new = len(shape) - len(old)
            rows = zip(old, shape[new:], strides, strict=True)
            strides = (0,) * new + tuple(stride if a == b else 0 for a, b, stride in rows)
        case "Slice":
            for axis, start, by in zip(
                *(settings[k] for k in ("axes", "starts", "steps")), strict=True
            ):
                offset = offset + start * strides[axis]
                strides = replaced(strides, axis, strides[axis] * by)
        case name if name not in PASSING:
            return None
    return Layout(shape, strides, offset)


def _regrouped(layout: Layout, shape: Shape) -> Shape:
    """Each run of axes without a gap is dealt out to the new ones, from the inside."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    sizes, strides = list(reversed(shape)), list[Dim]()
    for number, (count, stride) in enumerate(runs or [(1, 1)], 1):
        taken = len(sizes) if number >= len(runs) else _making(count, sizes)
        strides += [stride * numel(sizes[:i]) for i in range(taken)]
        del sizes[:taken]
    return tuple(reversed(strides))


def _making(count: Dim, sizes: Sequence[Dim]) -> int:
    """How many of the first sizes have this product."""
    products = [numel(sizes[:taken]) for taken in range(len(sizes) + 1)]
    if count in products:
        return products.index(count)
    for taken, product in enumerate(products):
        if agree(product, count):
            return taken
    raise Error("This view is possible only for some sizes.")


class Copies:
    """`contiguous` and its like copy for most sizes, but give the tensor itself for a few.

    That shows only if one of the two is written to, and the other is used afterwards.
    """

    def __init__(self) -> None:
        self._partners: dict[Alias, list[tuple[Alias, int, Layout]]] = {}

    def add(self, source: Alias, copy: Alias, layout: Layout) -> None:
        for one, other in ((source, copy), (copy, source)):
            self._partners.setdefault(one, []).append((other, other.version, layout))

    def note_use(self, root: Alias) -> None:
        for other, version, (shape, strides, _) in self._partners.get(root, ()):
            if other.version > version:
                gaps = zip(strides, shape[1:], strides[1:], strict=False)
                pairs = [*((n, 1) for n in shape), *((a, n * b) for a, n, b in gaps)]
                if any(
                    a != b and equal(a, b) for a, b in [*pairs, *((a, 1) for a in strides[-1:])]
                ):
                    raise Error("Whether this copies depends on the sizes.")
