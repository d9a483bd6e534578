"""Weights that differ between replicas. The graph has all their slices, but a replica only one."""

from __future__ import annotations

from tilegrad_compiler.core.values import OPERATORS, Array, Step, Value
from tilegrad_compiler.training.batching import REPLICA
from tilegrad_sim.lowering.flattening import FlatStep


def with_one_slice(step: FlatStep) -> FlatStep:
    """Cuts down what the replica's number picks from, and its gradient and optimizer state."""
    numbers = {x for x, name in step.state.items() if name == REPLICA}
    if not numbers:
        return step
    cut: dict[Value, Value] = {}
    constants, picks = set[Value](), set[int]()
    for position, s in enumerate(step.steps):
        given = [x for x in s.inputs if x is not None and not isinstance(x, Array)]
        wholes = [x for x in given if x in cut]
        if constants.issuperset(given):
            constants.update(s.outputs)
        elif all(x in numbers or x in constants for x in given):
            numbers.update(s.outputs)
        elif s.operator.name in ("Gather", "GatherGrad") and s.inputs[1] in numbers:
            picks.add(position)
            wholes = given[:1] if s.operator.name == "Gather" else list(s.outputs)
        for whole in wholes[:1]:
            alike = (x for x in (*given, *s.outputs) if x.shape == whole.shape and x not in cut)
            cut.update({x: Value((1, *x.shape[1:]), x.dtype) for x in alike})
    for s in reversed(step.steps):  # moments are widened before they meet their weight
        if s.operator.name == "Cast" and s.outputs[0] in cut and (x := s.inputs[0]):
            cut.setdefault(x, Value(cut[s.outputs[0]].shape, x.dtype))

    def narrowed(position: int, s: Step) -> Step:
        inputs, outputs = (
            [x and cut.get(x, x) for x in s.inputs],
            [cut.get(y, y) for y in s.outputs],
        )
        if position in picks:
            return Step(OPERATORS["Identity"], inputs[:1], {}, outputs, s.origin)
        return s._replace(inputs=inputs, outputs=outputs)

    return step._replace(
        steps=[narrowed(*pair) for pair in enumerate(step.steps)],
        state={cut.get(x, x): name for x, name in step.state.items()},
        results=[cut.get(y, y) for y in step.results],
        successors={cut.get(x, x): cut.get(y, y) for x, y in step.successors.items()},
    )
