"""A trace with named outputs, which a program can be assembled from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tilegrad_compiler.capture.leaves import Slot
from tilegrad_compiler.capture.tracing import Traced
from tilegrad_compiler.capture.trees import tensor_names
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.training.optimizers import Training
from tilegrad_compiler.training.recomputation import with_recomputation
from tilegrad_compiler.training.tidying import Tidying


class Keeping(NamedTuple):
    """What is kept of a tensor over a replica's micro-batches, in one update of each `period`."""

    mode: Literal["all", "final", "sum"]
    period: int = 1


ALL, FINAL = Keeping("all"), Keeping("final")


class LossPlace(NamedTuple):
    """Which of the returned tensors the loss is, or else which of the loss functions' results."""

    is_result: bool
    position: int


class Boundary(NamedTuple):
    """The inputs of a traced update, which take what the micro-batches have left, by name."""

    gradients: dict[str, Value]
    state: dict[str, Value]

    @property
    def inputs(self) -> list[Value]:
        return [*self.gradients.values(), *self.state.values()]


@dataclass(kw_only=True)
class TracedStep(Traced):
    """Inputs and outputs of a program keep these names. Only state counts as `changed`."""

    training: Training | None
    loss_scale: Value | None = None
    outputs: dict[str, Value] = field(default_factory=dict)
    keeping: dict[str, Keeping] = field(default_factory=dict)
    """For the outputs that are not kept as results are."""
    gradients: dict[str, Value] = field(default_factory=dict)
    conditions: dict[str, Value] = field(default_factory=dict)
    """For weights that take part in some steps only."""
    boundary: Boundary | None = None
    updated: dict[str, Value] = field(default_factory=dict)
    """The state that the steps after the boundary change."""
    found_gradients: list[Slot] = field(default_factory=list)
    """Each `.grad` that the function depends on."""
    left_gradients: list[Slot] = field(default_factory=list)
    argument_flags: dict[int, bool] = field(default_factory=dict)
    """The `requires_grad` of the call's tensors, where the function changes it."""
    attached: set[int] = field(default_factory=set)
    """The results that would have a `grad_fn`, if the function is more than `forward`."""
    syncs: list[Callable[[], object]] = field(default_factory=list)
    """What brings Python's objects up to date with the state, also after a failure."""
    device_settings: object = None
    unrepeatable: str = ""
    """Why it does not stand for several calls in a row."""

    result_names: list[str] = field(default_factory=list)
    losses: list[Value] = field(default_factory=list)
    """The results of loss functions."""
    loss_place: LossPlace | None = None
    written_arguments: dict[int, str] = field(default_factory=dict)
    """The output for each tensor of the call that `forward` changes in place."""
    tensor_names: list[str] = field(default_factory=list)
    """What can be anchored."""
    anchors: dict[str, str] = field(default_factory=dict)
    """The output for each anchor."""
    updated_anchors: dict[str, str] = field(default_factory=dict)
    """Outputs that are a weight after its update, and that weight."""
    reshaped: list[str] = field(default_factory=list)
    """The buffers that are given another shape or type."""
    overlaps: set[str] = field(default_factory=set)
    """The transfers, "FromHost" and "ToHost", that a device may overlap with compute."""

    @property
    def tables(self) -> dict[str, dict[str, Value]]:
        """All that it computes, by the name of the field."""
        names = "outputs", "changed", "gradients", "conditions", "updated", "stored"
        return {name: getattr(self, name) for name in names}

    def add_output(self, name: str, value: Value, keeping: Keeping | None = None) -> str:
        while name in self.outputs or name in self.arguments or name in self.state:
            name += "_"
        self.outputs[name] = value
        self.keeping |= {name: keeping} if keeping else {}
        return name

    def name_results(self, loss: Value | None = None) -> None:
        names = {loss: self.add_output("loss", loss, FINAL)} if loss else {}
        for value, name in zip(self.results, tensor_names(self.result_tree, "output"), strict=True):
            names[value] = names.get(value) or self.add_output(name, value)
            self.result_names.append(names[value])
            self.keeping.pop(names[value], None)
        self.keeping |= {self.result_names[i]: FINAL for i in self.numbers}
        for i, name in enumerate(self.arguments):
            if name in self.changed:
                new = self.changed.pop(name)
                self.written_arguments[i] = self.add_output(f"{name}.new", new, ALL)

    def finish(self, split: int) -> None:
        """Leaves the steps that are needed. The backward pass starts with the one at `split`."""
        for write in self.effects.writes:
            keeping = ALL if write.manner == "append" else FINAL
            self.keeping |= {stored.output: keeping for stored in write.tensors}
        if self.passed:
            self.add_output("checks", self.passed, FINAL)
        tidying, tables = Tidying(), self.tables.values()
        forward, backward = tidying(self.steps[:split]), tidying(self.steps[split:])
        for table in tables:
            table.update({name: tidying.value(x) for name, x in table.items()})
        self.losses = list(map(tidying.value, self.losses))
        needed = [x for table in tables for x in table.values()]
        self.steps = with_recomputation(forward, backward, needed)
