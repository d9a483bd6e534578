"""Decides which value a model trains on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tilegrad_compiler.autodiff.walk import downstream
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Step, Value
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
    learning = downstream(steps, trainable)
    scalars = [y for y in dict.fromkeys(results) if y.size == 1 and y.dtype in FLOATS]
    marks = [m for m in {m.value: m for m in marks}.values() if m.explicit or m.value in learning]
    reach = {mark.value: downstream(steps, [mark.value]) for mark in marks}
    final = [m for m in marks if not any(o is not m and o.value in reach[m.value] for o in marks)]

    if explicit := [mark for mark in final if mark.explicit]:
        loss = _only(explicit)
        rest = downstream([s for s in steps if loss not in s.outputs], trainable)
        if any(y in reach[loss] and y in rest for y in scalars):
            warnings.warn(
                "A returned scalar adds trainable terms to the result of identity_loss, and they "
                "are not trained on. Apply identity_loss last.",
                stacklevel=2,
            )
        return loss
    if len(final) == 1 and final[0].value in scalars:
        return final[0].value
    totals = [y for y in scalars if y in learning and all(y in reach[m.value] for m in final)]
    if len(totals) == 1:
        if len(final) == 1 and final[0].value.size == 1:
            warnings.warn(
                "Training on the scalar that the model returns. PopTorch would ignore what "
                f"follows the loss function at {final[0].location}. {_ADVICE}",
                stacklevel=2,
            )
        return totals[0]
    if totals:
        raise Error(
            f"Multiple independent losses found in graph: {len(totals)} returned scalars could "
            f"each be the loss. {_ADVICE}"
        )
    if not final:
        raise NoLossError(
            "Couldn't find a loss in graph: `forward` returns no scalar that depends on a "
            f"trainable weight. Compute the loss in `forward` and return it. {_ADVICE}"
        )
    return _only(final)


def _only(marks: Sequence[LossMark]) -> Value:
    if len(marks) > 1:
        places = "".join(f"\n  {mark.location}" for mark in marks)
        raise Error(f"Multiple independent losses found in graph:{places}\nAdd them up. {_ADVICE}")
    value, _, location = marks[0]
    if value.size != 1:
        raise Error(f"The loss must be a scalar tensor, but is {value}. Reduce it.", location)
    return value
