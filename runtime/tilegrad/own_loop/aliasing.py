"""Gives a graph's results the strides, and the shared storage, that they have in eager code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.freedom import Layout, dense_order
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import layout_of
from tilegrad_compiler.core.symbols import evaluated


class Recipe(NamedTuple):
    """How a result is had from an argument of the call, or from an output of the program."""

    is_argument: bool
    position: int
    order: Sequence[int] | None = None
    """The permutation that puts an output's axes back."""
    view: Layout | None = None
    is_detached: bool = False

    def result(self, args: Sequence[Any], outputs: Sequence[Any], sizes: Mapping[str, int]) -> Any:
        y = (args if self.is_argument else outputs)[self.position]
        if self.order:
            y = y.permute(self.order)
        if self.view:
            shape, strides, (offset,) = (
                [evaluated(dim, sizes) for dim in dims] for dims in (*self.view[:2], self.view[2:])
            )
            y = y.as_strided(shape, strides, y.storage_offset() + offset)
        return y.detach() if self.is_detached else y


def _is_detached(alias: Alias) -> bool:
    return bool(alias.parent and (alias.detached or _is_detached(alias.parent)))


def recipes_for(
    recorder: StandIns, results: Sequence[Any], args: Sequence[Any]
) -> tuple[list[Recipe], list[Any]]:
    """Also gives what the program must put out."""
    tensors = {id(y): y for y in results if isinstance(y, Tensor)}
    roots = {key: recorder.alias_of(y).root for key, y in tensors.items()}
    given = {recorder.alias_of(x): i for i, x in enumerate(args) if isinstance(x, Tensor)}
    counts, outputs, stored = Counter(roots.values()), list[Any](), dict[Alias, Recipe]()

    def put_out(y: Any) -> Recipe:
        order = dense_order(layout_of(y)) if isinstance(y, Tensor) else None
        if not order or (axes := order[::-1]) == sorted(axes):
            outputs.append(y)
            return Recipe(False, len(outputs) - 1)
        outputs.append(y.permute(axes))
        return Recipe(False, len(outputs) - 1, [axes.index(axis) for axis in sorted(axes)])

    def recipe(y: Any) -> Recipe:
        if (root := roots.get(id(y))) is None or (counts[root] == 1 and root not in given):
            return put_out(y)
        if y.requires_grad and _is_detached(recorder.alias_of(y)):  # its gradient is not the base's
            return put_out(y)
        base = args[given[root]] if root in given else recorder.holder_of(root)
        if base.dtype != y.dtype or not (root in given or dense_order(layout_of(base)) is not None):
            return put_out(y)
        if root not in stored:
            stored[root] = Recipe(True, given[root]) if root in given else put_out(base)
        if y is base:
            return stored[root]
        return stored[root]._replace(view=layout_of(y), is_detached=not y.requires_grad)

    with torch.enable_grad():
        found = {key: recipe(y) for key, y in {id(y): y for y in results}.items()}
    return [found[id(y)] for y in results], outputs
