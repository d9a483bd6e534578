"""What depends on what, among steps or anything else that has inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from typing import Any, Protocol, TypeVar


class Flows(Protocol):
    @property
    def inputs(self) -> Sequence[Any]: ...

    @property
    def outputs(self) -> Sequence[Any]: ...


AnyStep = TypeVar("AnyStep", bound=Flows)
Maker = TypeVar("Maker")


def live_steps(
    steps: Sequence[AnyStep], needed: Iterable[Hashable], given: Set[Hashable] = frozenset()
) -> list[AnyStep]:
    """The steps that make the needed values from those that are given."""
    wanted, kept = set(needed), []
    for step in reversed(steps):
        if not wanted.intersection(step.outputs) <= given:
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def makers_in_order(
    wanted: Iterable[Any],
    maker_of: Callable[[Any], Maker | None],
    operands: Callable[[Any], Iterable[Any]] = lambda step: step.inputs,
) -> Iterator[Maker]:
    """What makes each missing value, after what makes its missing operands.

    `maker_of` gives None for a value at hand, as a maker's results must be once it was yielded.
    """
    waiting = list(wanted)
    while waiting:
        if (maker := maker_of(waiting[-1])) is None:
            waiting.pop()
        elif missing := [x for x in operands(maker) if maker_of(x) is not None]:
            waiting += missing
        else:
            yield maker
