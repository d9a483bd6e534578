"""Cuts a forward and a backward pass into two programs, between which the host runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.routines import calls_host
from tilegrad_compiler.core.values import (
    Array,
    Step,
    Value,
    interpreting,
    size_named_by,
    zeros_like,
)
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.training.program import Output, Program
from tilegrad_compiler.training.step import FINAL

_MOVES = frozenset({"Reshape", "Transpose"})
_VIEWS = _MOVES | {"Cast", "Expand", "Slice"}


class Backward(NamedTuple):
    steps: Sequence[Step]
    saved: list[Value]
    """What it takes from the forward pass, and from the inputs of that."""
    seeds: list[Value]
    gradients: list[Value | None]

    def program(self, seeded: Collection[int]) -> Program:
        """Its arguments are what is saved, and then these seeds. Gradient `i` is output `g<i>`.

        Eager code does nothing for a result without a gradient, so no zero stands in for that.
        """
        builder, given = GraphBuilder(), [*self.saved, *(self.seeds[i] for i in seeded)]
        values: dict[Value | None, Value] = {
            x: builder.input(f"x{i}", x) for i, x in enumerate(given)
        }
        program = Program(builder.graph, [str(x.name) for x in builder.graph.inputs])
        absent = {*self.seeds} - {*given}
        carrying: set[Value | None] = {*given[len(self.saved) :]}
        with interpreting(builder):
            for step in self.steps:
                builder.origin, present = step.origin, [x for x in step.inputs if x not in absent]
                if not carrying.isdisjoint(step.inputs):
                    carrying.update(step.outputs)
                elif len(present) < len(step.inputs):
                    absent.update(step.outputs)
                    continue
                inputs = [
                    x and (zeros_like(x) if x in absent else values.get(x, x)) for x in step.inputs
                ]
                results = builder.apply(step.operator, inputs, step.attributes)
                values.update(zip(step.outputs, results, strict=True))
            for i, g in enumerate(self.gradients):
                if g is not None and g not in absent:
                    program.outputs[builder.output(f"g{i}", values.get(g, g))] = Output(FINAL, g)
        return program


def viewed_by(forward: Sequence[Step]) -> dict[Value, Value]:
    """For each view that the backward pass may take again, what it would be taken from."""
    bases: dict[Value, Value] = {}
    for step in forward:
        if step.operator.name in _VIEWS and (x := step.inputs[0]):
            bases[step.outputs[0]] = bases.get(x, x)
    return bases


def cut_off(
    forward: Sequence[Step],
    backward: Sequence[Step],
    seeds: list[Value],
    gradients: list[Value | None],
) -> Backward:
    """Views are not saved but taken again, so that each half can fold them into its kernels."""
    backward = live_steps(backward, filter(None, gradients))
    made = {y for step in forward for y in step.outputs}
    needed = {x for step in backward for x in step.inputs} | {*gradients}
    repeated: list[Step] = []
    at_hand: set[Value | None] = set()
    for step in forward:
        name = step.operator.name
        is_fixed = all(x is None or isinstance(x, Array) for x in step.inputs)
        is_free = all(x not in made or x in needed or x in at_hand for x in step.inputs)
        if name in _MOVES or (name in _VIEWS and is_free) or (is_fixed and not calls_host(step)):
            repeated += [step] * (not size_named_by(step.origin))
            at_hand.update(step.outputs if is_free else ())
    steps = live_steps([*repeated, *backward], filter(None, gradients))
    own = {None, *seeds, *(y for step in steps for y in step.outputs)}
    used = dict.fromkeys((*(x for step in steps for x in step.inputs), *gradients))
    saved = [x for x in used if x and x not in own and not isinstance(x, Array)]
    return Backward(steps, saved, seeds, gradients)
