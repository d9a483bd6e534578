"""What a kernel ranges over: rows, the columns that it reduces, and the threads that share them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tilegrad.backends.cuda.generating.elements import Writer
from tilegrad.backends.cuda.generating.places import ITEM, Place, divides, joined, whole
from tilegrad_compiler.core.shapes import Dim, Shape, numel
from tilegrad_compiler.core.symbols import typical

WARP, USUAL_BLOCK, _LARGEST_BLOCK = 32, 256, 1024
ENOUGH_THREADS = 2**17
_FEW = 4096


class Domain(NamedTuple):
    runs: tuple[tuple[Dim, bool], ...]
    """Neighbouring axes as one, and whether they are columns."""

    @staticmethod
    def reducing(shape: Shape, axes: Sequence[int]) -> Domain:
        sizes = [(size, axis in axes) for axis, size in enumerate(shape) if size != 1]
        runs = groupby(sizes, lambda pair: pair[1])
        return Domain(tuple((numel(size for size, _ in run), kind) for kind, run in runs))

    @staticmethod
    def flat(size: Dim) -> Domain:
        """For a kernel that reduces nothing."""
        width = ITEM.size if divides(ITEM.size, size) and typical(size) >= _FEW else 1
        return Domain.reducing((size // width, width), [1])

    def sizes(self, of_columns: bool) -> Shape:
        return tuple(size for size, kind in self.runs if kind == of_columns)

    @property
    def rows(self) -> Dim:
        return numel(self.sizes(False))

    @property
    def columns(self) -> Dim:
        return numel(self.sizes(True))

    @property
    def spacing(self) -> int:
        """Of the threads that share a row. Neighbours take what is adjacent in memory."""
        size, is_column = self.runs[-1] if self.runs else (1, True)
        return 1 if is_column else min(WARP, _power_of_two(typical(size)))

    @property
    def width(self) -> int:
        size, is_column = self.runs[-1] if self.runs else (1, False)
        return int(ITEM.size) if is_column and divides(ITEM.size, size) else 1

    @property
    def lanes(self) -> int:
        """How many threads share a row."""
        pieces = typical(self.columns) // self.width
        wanted = ENOUGH_THREADS // max(typical(self.rows), 1)
        if self.spacing > 1:
            return min(_power_of_two(min(wanted, pieces)), USUAL_BLOCK // self.spacing)
        return min(_power_of_two(min(max(wanted, WARP, pieces // 8), pieces)), _LARGEST_BLOCK)

    @property
    def turns(self) -> int:
        """That each takes along it."""
        return typical(self.columns) // self.width // self.lanes

    def row(self) -> Place:
        return whole("row", self.rows)

    def place(self, writer: Writer) -> Place:
        """Of a thread's element."""
        column = whole("piece", self.columns // self.width) + whole(ITEM.variable, self.width)
        at = [
            iter(writer.coordinates(place, self.sizes(kind)))
            for place, kind in ((self.row(), False), (column, True))
        ]
        return joined([next(at[kind]) for _, kind in self.runs])


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()
