"""Traces a function that steps optimizers again, until nothing more is learnt of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from tilegrad.training.first_state import FirstState, does_the_same
from tilegrad.training.known_optimizers import Optimizers
from tilegrad.training.stepping import Again, Stepping
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.step import TracedStep

Trace = Callable[[Stepping], TracedStep]


def settled(
    trace: Trace, known: Optimizers, freedom: Freedom, finds_state: bool = True
) -> TracedStep:
    while True:
        with suppress(Again):
            step = trace(stepping := Stepping(known, finds_state))
            if not (states := stepping.first_states):
                if stepping.finish(step):
                    return step
            elif not stepping.has_learnt:  # a trace that makes state is only a pattern for the next
                finds_state = False
                if later := _with_state(states, step, trace, known, freedom):
                    return later
        _take_back(freedom)


def _with_state(
    states: Mapping[int, FirstState],
    first: TracedStep,
    trace: Trace,
    known: Optimizers,
    freedom: Freedom,
) -> TracedStep | None:
    """The state stays only if the step does the same with it."""
    if not all(state.is_usable for state in states.values()):
        return None
    with ExitStack() as undo:
        for key, state in states.items():
            known.give_state(key, state, undo)
        _take_back(freedom)
        if not does_the_same(first, later := settled(trace, known, freedom, finds_state=False)):
            return None
        undo.pop_all()
    return later


def _take_back(freedom: Freedom) -> None:
    if not freedom.take_back():
        raise Error(
            "The function takes from an iterator after its optimizer's step. Do that first."
        )
