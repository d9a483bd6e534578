"""Decides which value a model trains on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tilegrad_compiler.autodiff.walk import downstream
from tilegrad_compiler.core.values import Array, Step, Value
from tilegrad_compiler.errors import Error, NoLossError
from tilegrad_compiler.interrupts import Scoped


class LossMark(NamedTuple):
    """The result of a loss function. `identity_loss` makes an explicit mark."""

    value: Value
    explicit: bool
    location: str


_ADVICE = "Pass the value to minimise through tilegrad.identity_loss."
_listener: Scoped[Callable[[Any, bool], object]] = Scoped(lambda loss, explicit: None)
noting_losses = _listener.using
Tensor = TypeVar("Tensor")


def note_loss(loss: Tensor, explicit: bool = False) -> Tensor:
    """Tells whoever listens that this is the result of a loss function."""
    _listener.get()(loss, explicit)
    return loss


def choose_loss(
    steps: Sequence[Step],
    marks: Sequence[LossMark],
    results: Sequence[Value],
    trainable: Sequence[Value],
) -> Value:
    """`results` are those that the front end has a gradient path for."""
    learning = downstream(steps, trainable)
    scalars = [y for y in dict.fromkeys(results) if y.size == 1 and y in learning]
    if explicit := [mark for mark in marks if mark.explicit]:
        loss = _only(explicit[-1:])
        rest = downstream([step for step in steps if loss not in step.outputs], trainable)
        flows = [x for x in downstream(steps, [loss]) if x in scalars and x in rest]
        if flows or any(loss not in downstream(steps, [mark.value]) for mark in explicit):
            warnings.warn(
                f"The loss is the last identity_loss, at {explicit[-1].location}. Other terms that "
                "are marked or added to it later are not trained on.",
                stacklevel=2,
            )
        return loss
    marks = [mark for mark in {m.value: m for m in marks}.values() if mark.value in learning]
    if not scalars:
        if not marks:
            raise NoLossError(
                "Couldn't find a loss in graph: `forward` returns no scalar that depends on a "
                f"trainable weight. Compute the loss in `forward` and return it. {_ADVICE}"
            )
        totals = _totals(steps, [mark.value for mark in marks])
        return _only([mark for mark in marks if mark.value in totals])
    if len(scalars) > 1:
        metrics = {y for x in scalars for y in _functions_of(x, steps)}
        scalars = _totals(steps, [y for y in scalars if y not in metrics])
    if len(scalars) > 1:
        fed = downstream(steps, [mark.value for mark in marks])
        scalars = [y for y in scalars if y in fed] or scalars
    lines = {y: str(step.origin) for step in steps for y in step.outputs if y in scalars}
    return _only([LossMark(y, False, lines.get(y, "a weight")) for y in scalars])


def _functions_of(x: Value, steps: Sequence[Step]) -> set[Value]:
    """What is computed from `x` and constants alone."""
    constants: set[Value | None] = {None}
    found = {x}
    for step in steps:
        varying = {a for a in step.inputs if a not in constants and not isinstance(a, Array)}
        if varying <= found:
            (found if varying else constants).update(step.outputs)
    return found - {x}


def _totals(steps: Sequence[Step], values: Sequence[Value]) -> list[Value]:
    """Those that flow into no other."""
    return [x for x in values if downstream(steps, [x]).isdisjoint({*values} - {x})]


def _only(marks: Sequence[LossMark]) -> Value:
    if len(marks) > 1:
        places = "".join(f"\n  {mark.location}" for mark in marks)
        raise Error(f"Multiple independent losses found in graph:{places}\nAdd them up. {_ADVICE}")
    value, _, location = marks[0]
    if value.size != 1:
        raise Error(f"The loss must be a scalar tensor, but is {value}. Reduce it.", location)
    return value
