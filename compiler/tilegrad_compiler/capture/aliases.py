"""Turns mutable tensors that share storage into immutable values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import numpy as np

from tilegrad_compiler.autodiff.walk import Tape
from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.shapes import fixed, fixed_shape, replaced
from tilegrad_compiler.core.values import (
    Step,
    Value,
    constant,
    current_interpreter,
    interpreting,
    op,
)
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.gradient_flow import PASSING
from tilegrad_compiler.operators.positions import progression

View = Callable[[Value], Value]


class Alias:
    """What a tensor holds now. A view's writes go up to its parent, and it re-reads when stale.

    A detached view shares elements with its parent, but each keeps its own gradient path. One that
    does more than pick elements is detached too, and has an `inverse`.
    """

    def __init__(
        self,
        value: Value,
        parent: Alias | None = None,
        view: View = lambda value: value,
        detached: bool = False,
        inverse: View | None = None,
    ) -> None:
        self.value, self.parent, self.view, self.detached = value, parent, view, detached
        self.inverse = inverse
        self.root: Alias = parent.root if parent else self
        self.version: int = parent.root.version if parent else 0

    def __setattr__(self, name: str, new: object) -> None:
        if (journal := _journal.get()) is not None and self not in journal:
            journal[self] = dict(vars(self))  # empty for an alias that is just being made
        super().__setattr__(name, new)

    def read(self) -> Value:
        if self.parent and self.version != self.root.version:
            fresh = self.view(self.parent.read())
            self.value = op.StraightThrough(fresh, self.value) if self.detached else fresh
            self.version = self.root.version
        return self.value

    def write(self, new: Value, with_gradient: bool = True) -> None:
        """Without a gradient, as under `no_grad`, the new elements keep the old gradient path."""
        if not with_gradient:
            new = op.StraightThrough(new, self.read())
        # Views in between are skipped: an expanded one would write back its stale repeats too.
        alias, views, is_cut, part, whole = self, list[View](), False, new, new
        while alias.parent:
            if alias.inverse:
                views, part = [], alias.inverse(whole)
            else:
                views = [alias.view, *views]
            alias, is_cut = alias.parent, is_cut or alias.detached
            if alias.detached or alias is self.root:
                whole = written_through(views, old := alias.read(), part)
                alias.value = op.StraightThrough(whole, old) if is_cut else whole
        self.root.version += 1
        self.value, self.version = new, self.root.version

    def part_from_views(self, known: Iterable[Alias]) -> None:
        """Leaves this root's views to a twin, so that later writes do not pass between them."""
        twin = Alias(self.value)
        twin.version = self.version
        for alias in known:
            while alias.parent and alias.root is self:
                alias.root, alias.parent = twin, twin if alias.parent is self else alias.parent
                alias = alias.parent


_journal: ContextVar[dict[Alias, dict[str, Any]] | None] = ContextVar("journal", default=None)


@contextmanager
def undone() -> Iterator[list[Alias]]:
    """Afterwards older aliases are as they were, and the list has the roots that were written."""
    written: list[Alias] = []
    token = _journal.set(journal := dict[Alias, dict[str, Any]]())
    try:
        yield written
    finally:
        _journal.reset(token)
        for alias, old in journal.items():
            written += (
                [alias] if old and alias is alias.root and alias.version > old["version"] else []
            )
            vars(alias).update(old)


def lasting(alias: Alias) -> Alias:
    """For an input's alias, which counts as older even if a loop's body is the first to use it."""
    (_journal.get() or {}).pop(alias, None)
    return alias


def written_through(views: list[View], whole: Value, part: Value) -> Value:
    """`whole`, with `part` where `views` look."""
    with interpreting(tape := Tape()):
        seen = _through(views, whole)
    steps, reached = list[Step](), {whole}
    for step in live_steps(tape.steps, [seen]):  # others compute positions
        if step.inputs[0] in reached:
            reached.update(step.outputs)
            steps += [step] * (step.operator.name not in PASSING)
    if not all(map(_has_no_repeats, steps)):
        return _by_positions(views, whole, part)
    for step in reversed(steps):
        (before, *others), settings = filter(None, step.inputs), step.attributes
        if step.operator.name == "Reshape":
            part = part.reshape(*before.shape)
        elif step.operator.name == "Transpose":
            part = part.permute(*map(settings["perm"].index, range(part.ndim)))
        elif step.operator.name == "Gather":
            part = _with_rows(before, settings["axis"], others[0], part)
        else:
            (start,), (axis,), (stride,) = settings["starts"], settings["axes"], settings["steps"]
            part = _with_rows(before, axis, progression(start, part.shape[axis], stride), part)
    return part


def _with_rows(whole: Value, axis: int, places: Value, rows: Value) -> Value:
    rows = rows.reshape(*replaced(whole.shape, axis, places.size))
    places = places.reshape(*replaced((1,) * rows.ndim, axis, places.size)).expand(*rows.shape)
    return op.ScatterElements(whole, places, rows, axis=axis, reduction="none")


def _has_no_repeats(step: Step) -> bool:
    if step.operator.name == "Gather":
        _, places = filter(None, step.inputs)
        known = current_interpreter().known(places)
        return places.size == 1 or (known is not None and np.unique(known).size == known.size)
    return step.operator.name in ("Reshape", "Transpose", "Slice")


def _through(views: list[View], x: Value) -> Value:
    return reduce(lambda seen, view: view(seen), views, x)


def _by_positions(views: list[View], whole: Value, part: Value) -> Value:
    """Viewing the positions finds them for any view, at a cost that grows with the whole."""
    everywhere = np.arange(fixed(whole.size))
    places = _through(views, constant(everywhere).reshape(*fixed_shape(whole.shape)))
    if (known := current_interpreter().known(places)) is not None:
        if np.array_equal(known.ravel(), everywhere):
            return part.reshape(*whole.shape)
        if np.bincount(known.ravel()).max(initial=0) > 1:
            raise Error(
                "This writes to a view whose elements share memory, as those of `expand` and "
                "`unfold` can, so that one place is written twice. Write to a clone() of the view."
            )
        places = constant(known.ravel())
    flat, updates = whole.reshape(whole.size), part.reshape(part.size)
    result = op.ScatterElements(flat, places.reshape(part.size), updates, axis=0, reduction="none")
    return result.reshape(*whole.shape)
