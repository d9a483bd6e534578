"""Operators that leave a value as it is and change where its gradient goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilegrad_compiler.core.values import Step, Thunks, Value, no_gradient, op
from tilegrad_compiler.operators.table import composite, computed, gradient, same_type


@composite("StopGradient", infer=same_type, gradient=no_gradient)
def _stop_gradient(x: Value) -> Value:
    return x


@composite("StraightThrough", infer=same_type)
def _straight_through(x: Value, path: Value) -> Value:
    """The elements of `x` with the gradient path of `path`, as a write under `no_grad` gives."""
    return x


@gradient("StraightThrough")
def _straight_through_gradient(g: Value, y: Value, x: Value, path: Value) -> Thunks:
    return None, lambda: g


@composite("CustomGradient")
def _custom_gradient(*inputs: Value, results: int, backward: object) -> Sequence[Value]:
    """Passes on its first inputs. `backward` turns their gradients into those of the rest."""
    return inputs[:results]


@gradient("CustomGradient")
def _custom_rule(
    g: Value | Sequence[Value | None],
    y: object,
    *inputs: Value,
    results: int,
    backward: Callable[[Sequence[Value | None]], Sequence[Value | None]],
) -> Thunks:
    return [*[None] * results, *computed(backward([g] if isinstance(g, Value) else g))]


@composite("Checkpoint", infer=same_type, gradient=lambda g, y, x: [lambda: g])
def _checkpoint(x: Value) -> Value:
    """A value that is kept, where those before it are computed again for the backward pass."""
    return x


FORGOTTEN = "forgotten"
"""The hint of steps that the backward pass repeats. Its value tells their stretch from others."""


@composite("After", infer=same_type, gradient=lambda g, y, x, other: [lambda: g])
def _after(x: Value, other: Value) -> Value:
    """`x`, but not before `other` is computed."""
    return op.Where(op.Equal(op.Shape(other, start=0, end=0).sum((0,), keepdims=False), 0), x, 0)


PASSING = frozenset({"Identity", "StopGradient", "StraightThrough", "CustomGradient"})
"""They change no element, so they can go once the gradients are derived."""


def passed_on(step: Step) -> list[Value]:
    """What stands for the outputs of a step that is `PASSING`."""
    return list(filter(None, step.inputs))[: len(step.outputs)]
