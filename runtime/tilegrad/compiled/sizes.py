"""Chooses how much a trace leaves to the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.errors import Error

Shapes = Sequence[tuple[str, Sequence[int]]]
"""Of a call's tensors, with their names."""
Sizes = dict[int, dict[int, str]]
Dimension = tuple[str, int, int]
"""A tensor's name and rank, and an axis."""
Result = TypeVar("Result")


class Varying:
    """Learns from the calls that need a trace. The first has fixed sizes.

    Those that then change become symbols, and so does the batch, for a short last one. When still
    others change, all do, so that no more traces are needed: the model fixes those that it must.
    """

    def __init__(self) -> None:
        self._first: dict[Dimension, int] = {}
        self._largest: dict[Dimension, int] = {}
        self._changed: set[Dimension] = set()
        self._widenings = 0
        self._kinds: dict[Dimension, int] = {}
        """Equal for sizes in like places that have always been equal, which share an unknown."""
        self._in_vain: list[tuple[Sizes, bool]] = []
        self.obstacle = ""
        """Why symbols were last given up."""

    def attempt(self, shapes: Shapes, trace: Callable[[Freedom], Result]) -> Result:
        """Python cannot do all with a symbol that it can with a number, so it may get fewer."""
        self._note(shapes)
        choices = self._choices(shapes)
        failed, obstacle = list[tuple[Sizes, bool]](), ""
        for sizes, data in ((sizes, data) for sizes in choices for data in (True, False)):
            if (sizes, data) in (*failed, *self._in_vain) and (sizes or data):
                continue
            try:
                result = trace(
                    freedom := Freedom(sizes, data, True, self._largest_of(shapes, sizes))
                )
                break
            except Exception as error:
                if not ((sizes or freedom.has_used_data) and freedom.take_back()):
                    raise
                failed += [(sizes, data), *[(sizes, False)] * (not freedom.has_used_data)]
                obstacle = obstacle or _told(error)
        for sizes, data in failed:  # a size of 1 may have been the cause, and says little
            if all(shapes[i][1][axis] > 1 for i, axes in sizes.items() for axis in axes):
                self._in_vain.append((sizes, data))
        self.obstacle = obstacle or self.obstacle
        return result

    def _note(self, shapes: Shapes) -> None:
        sizes = {(k, len(shape), axis): n for k, shape in shapes for axis, n in enumerate(shape)}
        changed = {x for x, size in sizes.items() if self._first.setdefault(x, size) != size}
        before = self._variety()
        self._changed |= changed
        for x, size in sizes.items():
            self._largest[x] = max(size, self._largest.get(x, 0))
            self._kinds[x] = hash((self._kinds.get(x, x[2] and x[1:]), size))
        self._widenings += self._variety() != before

    def _variety(self) -> tuple[int, int]:
        return len(self._changed), len({self._kinds[x] for x in self._changed})

    def _choices(self, shapes: Shapes) -> list[Sizes]:
        """From the freest to none."""
        likely = None if self._widenings > 1 else 1 if self._changed else 0
        return [self._free(shapes, likely), self._free(shapes, 0), {}]

    def _free(self, shapes: Shapes, likely: int | None) -> Sizes:
        """The sizes that have changed, and those of the first `likely` axes. None is all."""
        found, names = Sizes(), dict[tuple[int, int], str]()
        for i, (name, shape) in enumerate(shapes):
            for axis, size in enumerate(shape):
                dimension = name, len(shape), axis
                is_likely = likely is None or axis < likely
                if size and (dimension in self._changed or (is_likely and size > 1)):
                    unknown = names.setdefault((self._kinds[dimension], size), f"s{len(names)}")
                    found.setdefault(i, {})[axis] = unknown
        return found

    def _largest_of(self, shapes: Shapes, sizes: Sizes) -> dict[str, int]:
        return {
            unknown: self._largest[shapes[i][0], len(shapes[i][1]), axis]
            for i, axes in sizes.items()
            for axis, unknown in axes.items()
        }


class Declared(Varying):
    """For a function whose caller has learnt which sizes vary."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._sizes = sizes

    def _choices(self, shapes: Shapes) -> list[Sizes]:
        has_elements = all(shapes[i][1][axis] for i, axes in self._sizes.items() for axis in axes)
        return [self._sizes, {}] if has_elements else [{}]


def _told(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
