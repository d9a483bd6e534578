"""Lets one trace serve for any value of the Python numbers that the host keeps changing.

`forward` is traced once more, with a `Number` in the place of each. That trace is used only if it
computes just what the plain one does. Otherwise an integer argument becomes a symbol, as a size
does, and for other numbers each new value costs a trace.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from inspect import BoundArguments
from typing import Any, NamedTuple

import numpy as np

from tilegrad.compiled.arguments import Arguments
from tilegrad.compiled.guards import Change, Fact, Guard
from tilegrad.compiled.tape import NUMBERS, Number, Tape, following_math
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad_compiler.capture.python import writes
from tilegrad_compiler.capture.python.holders import ITEMS
from tilegrad_compiler.capture.python.places import Place
from tilegrad_compiler.capture.trees import constants_in, with_constants
from tilegrad_compiler.core.routines import calls_host
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.repeating import meaning
from tilegrad_compiler.training.step import TracedStep

Retrace = Callable[[BoundArguments, Mapping[str, Tensor]], TracedStep]
"""Takes the arguments that are to be symbols too, each in a tensor."""


class Scheduled(NamedTuple):
    step: TracedStep
    arguments: Sequence[str] = ()
    """Those that may have any value."""
    guards: Sequence[Guard] = ()
    fed: Mapping[Array, Tensor] = {}
    """The step's constants that must become inputs, with the tensors that the guards fill."""


class Schedules:
    def __init__(self, arguments: Arguments, frontend: Frontend) -> None:
        self._arguments, self._frontend = arguments, frontend
        self._changing: set[str] = set()
        self._in_vain: list[Collection[str]] = []

    def for_any_value(
        self,
        plain: TracedStep,
        causes: Sequence[Change],
        trace: Retrace,
        has_symbols: bool,
    ) -> Scheduled:
        self._changing |= {cause.fact.name for cause in causes if cause.fact.what == "Value"}
        if not self._changing or plain.effects.cause or any(map(calls_host, plain.steps)):
            return Scheduled(plain)
        call = self._arguments.bound()
        given = [k for k, x in call.arguments.items() if k in self._changing and type(x) in NUMBERS]
        held = dict(self._places_in(plain))
        found = self._with_tape(plain, call, given, held, trace)
        counts = [name for name in given if type(call.arguments[name]) is int and has_symbols]
        return found or self._with_symbols(counts, trace) or Scheduled(plain)

    def _with_symbols(self, names: Sequence[str], trace: Retrace) -> Scheduled | None:
        """For integer arguments that are sizes or positions."""
        if not names or tuple(names) in self._in_vain:
            return None
        arrays = {name: np.zeros((), np.int64) for name in names}

        def holds() -> bool:
            passed = self._arguments.bound().arguments
            for name, array in arrays.items():
                if type(number := passed.get(name)) is not int or abs(number) >= 2**62:
                    return False
                array[...] = number
            return True

        with suppress(Error):
            hosts = {name: self._frontend.from_numpy(array) for name, array in arrays.items()}
            if holds() and not _fixes_any(step := trace(self._arguments.bound(), hosts)):
                fact = Fact("Value", f"the type of {', '.join(names)}")
                return Scheduled(step, names, [Guard(lambda: {fact: holds()}, lambda: holds)])
        self._in_vain.append(tuple(names))
        return None

    def _with_tape(
        self,
        plain: TracedStep,
        call: BoundArguments,
        given: list[str],
        held: dict[str, Place],
        trace: Retrace,
    ) -> Scheduled | None:
        if not (names := {*given, *held}) or names in self._in_vain:
            return None
        places = [*(Place(call.arguments, ITEMS, name) for name in given), *held.values()]
        try:
            with _standing_in(places, self._frontend) as tape, following_math():
                step = trace(call, {})
        except Error:  # such as a function in C that takes only real numbers
            tape.is_whole = False
        if not (tape.is_whole and _is_as_good(step, plain, tape)):
            self._in_vain.append(names)
            return None
        step, fed = _with_feeds_as_constants(step, tape)
        return Scheduled(step, given, [self._guard(step, tape, given, held)], fed)

    def _places_in(self, step: TracedStep) -> Iterator[tuple[str, Place]]:
        for holder in step.effects.reads.holders:
            for key, value in holder.contents.items():
                name = holder.kind.label(holder.path, key) if type(value) in NUMBERS else ""
                if name in self._changing:
                    yield name, Place(holder.owner, holder.kind, key)

    def _guard(
        self, step: TracedStep, tape: Tape, given: Sequence[str], held: dict[str, Place]
    ) -> Guard:
        reads, arguments, line = step.effects.reads, self._arguments, ""
        for owner, kind, key in held.values():
            for holder in (x for x in reads.by_owner[id(owner)] if x.kind is kind):
                holder.free.add(key)
                line = line or holder.line_of(key)

        kept = [x for x in _constants_of(step) if type(x) is Number]
        reads.current |= {id(x): tape.value(x) for x in kept}

        def holds() -> bool:
            numbers = [kind.read(reads.now(x)).get(key) for x, kind, key in held.values()]
            passed = arguments.bound().arguments if given else {}
            is_alike = tape.replay([*map(passed.get, given), *numbers])
            reads.current |= {id(x): tape.latest[x.place] for x in kept}
            return is_alike

        fact = Fact("Value", f"the comparisons of {', '.join([*given, *held])}", line)
        return Guard(lambda: {fact: holds()}, lambda: holds)


@contextmanager
def _standing_in(places: Sequence[Place], frontend: Frontend) -> Iterator[Tape]:
    tape = Tape([place.read() for place in places], frontend)
    try:
        for i, place in enumerate(places):
            place.write(Number(tape, i))
        yield tape
    finally:
        tape.is_open = False
        for place in places:
            if type(number := place.read()) is Number:  # unless another thread has assigned it
                place.write(tape.value(number))


def _fixes_any(step: TracedStep) -> bool:
    return any(x.is_data and isinstance(x.replacement, int) for x in step.assumptions.unknowns)


def _with_feeds_as_constants(
    step: TracedStep, tape: Tape
) -> tuple[TracedStep, dict[Array, Tensor]]:
    """Gives it the form of a plain trace, so that the two can share a program."""
    feeds, state = {id(x.host): x.array for x in tape.feeds}, step.state
    fed = {Array(feeds[id(x.host)]): x for x in state.values() if id(x.host) in feeds}
    constants: dict[Any, Any] = {x.value: constant for constant, x in fed.items()}
    steps = [s._replace(inputs=[constants.get(x, x) for x in s.inputs]) for s in step.steps]
    state = {name: x for name, x in state.items() if id(x.host) not in feeds}
    return replace(step, steps=steps, state=state), {k: x.host for k, x in fed.items()}


def _constants_of(step: TracedStep) -> list[Any]:
    """Those that it returns or stores."""
    trees = step.result_tree, *(write.contents for write in step.effects.writes)
    return [x for tree in trees for x in constants_in(tree)]


def _is_as_good(step: TracedStep, plain: TracedStep, tape: Tape) -> bool:
    """A number that is kept where no call can replace it would keep its value."""
    others = [x for x in _constants_of(step) if type(x) is not Number]
    found = writes.hidden_in(others, lambda x: id(x) in plain.effects.reads.references)
    if any(type(x) is Number for x in found) or step.effects.cause:
        return False
    valued = with_constants(step.result_tree, lambda x: tape.value(x) if type(x) is Number else x)
    if valued != plain.result_tree:
        return False
    constants = {id(host): Array(array) for _, host, array in tape.feeds}
    return meaning(step, constants, step.stored) == meaning(plain, {}, plain.stored)
