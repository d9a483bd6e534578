"""Traces an export with all the sizes free that the model allows, or with those that are named."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilegrad.compiled.arguments import shapes_in
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.interchange.size_one import serves_size_one
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.trees import with_tensors
from tilegrad_compiler.core.assumptions import Condition
from tilegrad_compiler.core.symbols import Symbol, settled
from tilegrad_compiler.errors import Error, InvalidValueError
from tilegrad_compiler.training.step import TracedStep

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
"""For inputs by name: their free axes, with or without names for the sizes."""
Trace = Callable[[inspect.BoundArguments, Freedom], TracedStep]
Names = dict[tuple[int, int], str]
"""By a tensor's position and its axis."""


class Generalized(NamedTuple):
    step: TracedStep
    names: dict[str, str]
    """What the file calls each unknown."""
    needless: Sequence[Condition] = ()
    obstacle: str = ""
    """Why the batch is not free, if it should have been."""


class FreeSizes:
    def __init__(
        self, trace: Trace, call: inspect.BoundArguments, frontend: Frontend, pieces: int
    ) -> None:
        """`pieces` micro-batches are in the call."""
        self._trace, self._call, self._frontend, self._pieces = trace, call, frontend, pieces
        found = shapes_in(call, frontend.library.Tensor, pieces)
        self._inputs = [name for name, _ in found]
        self._shapes = [shape for _, shape in found]

    def named(self, dynamic_axes: DynamicAxes) -> Generalized:
        found = self._with(names := dict(self._asked_for(dynamic_axes)))
        for (i, axis), name in names.items():
            if cause := _fixing(found.step, i, axis):
                raise Error(f"The size {name} cannot be free, since this fixes it.", cause)
        return found

    def all(self) -> Generalized:
        """An inner size of 1 is taken to be meant."""
        axes = [(i, axis) for i, s in enumerate(self._shapes) for axis, n in enumerate(s) if n]
        axes = [(i, axis) for i, axis in axes if not axis or self._shapes[i][axis] > 1]
        names = {x: self._name(*x) if x != axes[0] or x[1] else "batch" for x in axes}
        rows = self._shapes[axes[0][0]][0] if axes else 0
        batch: Names = {(i, a): "batch" for i, a in axes if not a and self._shapes[i][0] == rows}
        larger = {(i, a): name for (i, a), name in names.items() if self._shapes[i][a] > 1}
        obstacle, tried = "", list[Names]()
        for choice in (names, larger, batch):
            if choice and choice not in tried:
                tried.append(choice)
                try:
                    found = self._with(choice, may_tie=True)
                except Exception as error:  # the model's own code may refuse a symbol in any way
                    obstacle = obstacle or str(error)
                    continue
                cause = _fixing(found.step, *axes[0])
                return found._replace(obstacle=cause and (obstacle or f"It is fixed at {cause}"))
        return self._with({})._replace(obstacle=obstacle)

    def _asked_for(self, dynamic_axes: DynamicAxes) -> Iterator[tuple[tuple[int, int], str]]:
        for name, axes in dynamic_axes.items():
            if name not in self._inputs:
                raise InvalidValueError(
                    f"dynamic_axes names {name!r}, but the inputs are {', '.join(self._inputs)}. "
                    "The sizes of outputs follow from theirs."
                )
            shape = self._shapes[i := self._inputs.index(name)]
            for axis in axes:
                if not (-len(shape) <= axis < len(shape) and shape[axis]):
                    raise InvalidValueError(f"{name} has no axis {axis} with elements to be free.")
                place = i, axis % len(shape)
                yield place, axes[axis] if isinstance(axes, Mapping) else self._name(*place)

    def _name(self, position: int, axis: int) -> str:
        return f"{self._inputs[position]}_{axis}"

    def _with(self, names: Names, may_tie: bool = False) -> Generalized:
        """A size of 1 would hide what the model does with others, so the example gets 2."""
        unknowns = {name: f"s{i}" for i, name in enumerate(dict.fromkeys(names.values()))}
        sizes, examples = dict[int, dict[int, str]](), dict[str, int]()
        for (i, axis), name in names.items():
            sizes.setdefault(i, {})[axis] = unknowns[name]
            size = max(self._shapes[i][axis], 2)
            if examples.setdefault(unknowns[name], size) != size:
                raise InvalidValueError(f"The example has different sizes for {name}.")
        step = self._trace(self._resized(sizes, examples), Freedom(sizes, data=True))
        if may_tie and (tied := _tied(names, unknowns, step)) != names:
            return self._with(tied)

        def trial(numbers: Mapping[str, int]) -> tuple[TracedStep, list[Any]]:
            with warnings.catch_warnings(action="ignore"):  # the first trace has given them
                call = self._resized(sizes, numbers)
                return self._trace(call, Freedom(data=True)), self._first_pieces(call)

        needless = serves_size_one(step, trial, self._frontend.to_numpy)
        return Generalized(step, {unknown: name for name, unknown in unknowns.items()}, needless)

    def _resized(
        self, sizes: Mapping[int, Mapping[int, str]], numbers: Mapping[str, int]
    ) -> inspect.BoundArguments:
        frontend, positions = self._frontend, iter(range(len(self._inputs)))

        def resized(x: Tensor, _: str) -> Tensor:
            array = frontend.to_numpy(x)
            for axis, unknown in sizes.get(next(positions), {}).items():
                count = numbers[unknown] * (1 if axis else self._pieces)
                array = array.take(np.arange(count), axis, mode="wrap")
            return frontend.from_numpy(np.array(array)).to(x.device).requires_grad_(x.requires_grad)

        return with_tensors(self._call, frontend.library.Tensor, resized)

    def _first_pieces(self, call: inspect.BoundArguments) -> list[Any]:
        arrays: list[Any] = []

        def note(x: Tensor, _: str) -> None:
            array = np.asarray(self._frontend.to_numpy(x))
            arrays.append(array[: len(array) // self._pieces] if array.ndim else array)

        with_tensors(call, self._frontend.library.Tensor, note)
        return arrays


def _tied(names: Names, unknowns: Mapping[str, str], step: TracedStep) -> Names:
    """Where the model needs only products to be equal, like sizes are taken to be one."""
    equations = (settled(x.difference) for x in step.assumptions.conditions if x.relation == "==")
    entangled = {u.text for x in equations if isinstance(x, Symbol) for u in x.unknowns}
    first, examples = dict[tuple[int, int], str](), step.assumptions.examples
    return {
        (i, axis): first.setdefault((axis, examples[unknowns[name]]), name)
        if unknowns[name] in entangled
        else name
        for (i, axis), name in names.items()
    }


def _fixing(step: TracedStep, position: int, axis: int) -> str:
    """The user's line that has made a size a number, if it is one."""
    size = step.layouts[position].shape[axis] if position in step.layouts else 0
    if isinstance(settled(size), Symbol):
        return ""
    equations = (x for x in step.assumptions.conditions if x.relation == "==")
    related, location = set(size.unknowns if isinstance(size, Symbol) else ()), "the example"
    for x in equations:
        if not related.isdisjoint(x.difference.unknowns):
            related, location = related.union(x.difference.unknowns), x.location
            if len(x.difference.unknowns) == 1:
                break
    return location
