"""The gradient of a `repeat`: a loop that calls its body's gradient graph, last pass first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad.xl import dtypes, ops
from tilegrad.xl.graph import gir
from tilegrad.xl.nodes import compute
from tilegrad.xl.tensor import Tensor, constant, type_of
from tilegrad.xl.transforms.connections import GradGraphInfo
from tilegrad_compiler.core.values import zeros_like


@dataclass
class ReverseLoop:
    """All tensors named here are the body's."""

    body: GradGraphInfo
    count: int
    carried: dict[Tensor, Tensor]
    """Each input that is fed back, and the output that it comes from."""
    shared: Sequence[Tensor]
    """Inputs that are the same in every pass, so that their gradients add up."""
    seeded: Sequence[Tensor]
    """What is given a gradient in every pass, as it is for a second derivative."""

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        """Gives the gradients of `carried` and `shared`.

        Takes those of the carried outputs and of `seeded`, and then the saved tensors. What
        changes from pass to pass has a row for each.
        """
        finals, tables = list(operands[: len(self.carried)]), list(operands[len(self.carried) :])
        totals = list(map(_zeros, self.shared))
        if not self.count:
            return [*finals, *totals]
        start = constant(self.count, dtypes.int64), finals, totals, tables
        return ops.repeat(gir().create_graph(self._undo_pass, *start), self.count, *start)[1:]

    def _undo_pass(
        self, left: Tensor, finals: list[Tensor], totals: list[Tensor], tables: list[Tensor]
    ) -> list[Tensor]:
        turn, body = left - 1, self.body
        rows = [
            table if table.rank == t.rank else table[turn]
            for t, table in zip([*self.seeded, *body._saved], tables, strict=True)
        ]
        flowing: dict[Tensor, Tensor] = {}
        for y, g in zip([*self.carried.values(), *self.seeded], [*finals, *rows], strict=False):
            flowing[y] = flowing[y] + g if y in flowing else g
        seeds = [flowing.pop(y) if y in flowing else _zeros(y) for y in body._provided]
        results = ops.call(body.graph, seeds, rows[len(self.seeded) :])
        found = dict(zip(body.outputs, results, strict=True))
        added = [total + found[x] for x, total in zip(self.shared, totals, strict=True)]
        return [turn, *(found[x] for x in self.carried), *added]


def _zeros(like: Tensor) -> Tensor:
    spec = like.spec
    return compute("zeros", lambda: zeros_like(type_of(spec)))
