"""Traces the forward and backward pass of one micro-batch."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from tilegrad_compiler.autodiff.walk import downstream
from tilegrad_compiler.capture.attributes import Read
from tilegrad_compiler.capture.recorder import Recorder, Source
from tilegrad_compiler.capture.trees import Tree, flatten, tensor_names, unflatten
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Origin, Step, Value, full, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import steps_of
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.loss import choose_loss
from tilegrad_compiler.training.names import GRADIENT, UPDATED, named_values
from tilegrad_compiler.training.optimizers import Training
from tilegrad_compiler.training.reach import both, conditions_of_reach
from tilegrad_compiler.training.recomputation import with_recomputation
from tilegrad_compiler.training.tidying import Tidying

CHECKS = "checks"


class LossPlace(NamedTuple):
    """Which of the returned tensors the loss is, or else which of the loss functions' results."""

    is_result: bool
    position: int


class State(NamedTuple):
    host: Any
    value: Value


@dataclass
class TracedStep:
    """Steps over named inputs. Inputs and outputs of a program keep these names."""

    steps: Sequence[Step] = ()
    arguments: dict[str, Value] = field(default_factory=dict)
    state: dict[str, State] = field(default_factory=dict)
    random_state: Value | None = None
    streams: int = 0
    loss_scale: Value | None = None

    outputs: dict[str, Value] = field(default_factory=dict)
    changed: dict[str, Value] = field(default_factory=dict)
    """The state that `forward` writes to."""
    gradients: dict[str, Value] = field(default_factory=dict)
    conditions: dict[str, Value] = field(default_factory=dict)
    """For weights that take part in some steps only."""

    results: list[str] = field(default_factory=list)
    """The output for each tensor that `forward` returns."""
    result_tree: Tree = None
    loss_place: LossPlace | None = None
    written_arguments: dict[int, str] = field(default_factory=dict)
    """The output for each tensor of the call that `forward` changes in place."""
    tensor_names: list[str] = field(default_factory=list)
    """What can be anchored."""
    anchors: dict[str, str] = field(default_factory=dict)
    """The output for each anchor."""
    updated_anchors: dict[str, str] = field(default_factory=dict)
    """Outputs that are a weight after its update, and that weight."""
    reads: list[Read] = field(default_factory=list)
    reads_strides: bool = False
    """Whether it is right only for tensors that lie in storage as new ones do."""


def trace_step(
    recorder: Recorder,
    model: Any,
    call: inspect.BoundArguments,
    training: Training | None,
    observe: Observer,
    anchors: Mapping[str, str] | None = None,
) -> TracedStep:
    """Without `training`, the step is the forward pass alone. `anchors` are tensors to give too."""
    return _Tracing(recorder, training, lambda stage: observe(stage, recorder.builder.graph)).run(
        model, call, anchors or {}
    )


class _Tracing:
    def __init__(
        self, recorder: Recorder, training: Training | None, show: Callable[[str], None]
    ) -> None:
        self.recorder, self.builder, self.training = recorder, recorder.builder, training
        self.show, self.step = show, TracedStep()

    def run(
        self, model: Any, call: inspect.BoundArguments, anchors: Mapping[str, str]
    ) -> TracedStep:
        recorder, step = self.recorder, self.step
        recorder.prepare(call)
        with recorder.recording():
            arguments = self._feed(call)
            with recorder.gradient_mode(True):
                results = self._results(model(*call.args, **call.kwargs))
            recorder.raise_unsupported()
            loss = self._loss(results) if self.training else None
            self._emit(results, loss, arguments)
            self.show("forward")
            forward = steps_of(self.builder.graph)
            inputs = {s.name: s.initial for s in (*recorder.state.values(), *arguments)}
            names = named_values(
                forward, inputs, [s.initial for s in arguments], recorder.names_have_modules
            )
            if loss is not None:
                self._backward(forward, loss, names, anchors)
                self.show("backward")
            self._anchor(names, anchors)
            if recorder.checks:
                self._output(CHECKS, reduce(op.And, recorder.checks))
        self._finish(len(forward))
        return step

    def _feed(self, call: inspect.BoundArguments) -> list[Source]:
        """Replaces the call's tensors with stand-ins."""
        sources: list[Source] = []
        for name, argument in call.arguments.items():
            tensors: list[Any] = []
            tree = flatten(argument, self.recorder.tensor_type, tensors)
            if tensors:
                fed = list(map(self.recorder.source, tensors, tensor_names(tree, name)))
                call.arguments[name] = unflatten(tree, (source.stand_in for source in fed))
                sources += fed
        self.step.arguments = {source.name: source.initial for source in sources}
        return sources

    def _results(self, returned: Any) -> list[Value]:
        tensors: list[Any] = []
        self.step.result_tree = flatten(returned, self.recorder.tensor_type, tensors)
        return [self.recorder.read(tensor) for tensor in tensors]

    def _loss(self, results: Sequence[Value]) -> Value:
        recorder = self.recorder
        self.builder.origin = _definition(recorder.modules[""])
        trainable = {source.name for source in self._trainable()}
        learning = [
            source
            for source in recorder.state.values()
            if source.name in trainable
            or (source.host.requires_grad and source.stand_in.requires_grad)
        ]
        if strays := [source.name for source in learning if source.name not in trainable]:
            warnings.warn(
                f"These parameters are in no optimizer group and stay frozen: {', '.join(strays)}",
                stacklevel=2,
            )
        weights = [source.initial for source in learning]
        loss = choose_loss(steps_of(self.builder.graph), recorder.losses, results, weights)
        recorder.check_gradient_paths(loss)
        among = results if loss in results else [mark.value for mark in recorder.losses]
        self.step.loss_place = LossPlace(among is results, among.index(loss))
        return loss

    def _trainable(self) -> list[Source]:
        known, groups = self.recorder.state, self.training.groups if self.training else ()
        members = (known[id(p)] for group in groups for p in group.parameters if id(p) in known)
        return [source for source in members if source.stand_in.requires_grad]  # as forward left it

    def _output(self, name: str, value: Value) -> str:
        name = self.builder.output(name, value)
        self.step.outputs[name] = value
        return name

    def _emit(
        self, results: Sequence[Value], loss: Value | None, arguments: Sequence[Source]
    ) -> None:
        step = self.step
        names = {} if loss is None else {loss: self._output("loss", loss)}
        for value, name in zip(results, tensor_names(step.result_tree, "output"), strict=True):
            names[value] = names.get(value) or self._output(name, value)
            step.results.append(names[value])
        for i, source in enumerate(arguments):
            if source.alias.version:
                step.written_arguments[i] = self._output(f"{source.name}.new", source.alias.read())

    def _backward(
        self,
        forward: Sequence[Step],
        loss: Value,
        names: dict[str, Value],
        anchors: Mapping[str, str],
    ) -> None:
        step, weights = self.step, {source.name: source.initial for source in self._trainable()}
        watched = {k: names[k] for k in names if GRADIENT + k in anchors.values()}
        seed = full(loss.shape, 1, loss.dtype)
        if self.training and self.training.scales_loss:
            step.loss_scale = self.builder.input("loss_scale", Value((), FLOAT32))
            seed = step.loss_scale.cast(loss.dtype).expand(*loss.shape)
        found = self.recorder.gradients([(loss, seed)], [*weights.values(), *watched.values()])
        step.gradients = {name: found[x] for name, x in weights.items() if x in found}
        self._find_conditions(forward, loss, {name: weights[name] for name in step.gradients})
        reached = self.builder.reached & downstream(steps_of(self.builder.graph), weights.values())
        step.tensor_names += [GRADIENT + k for k, x in names.items() if x in reached]
        step.tensor_names += [UPDATED + name for name in step.gradients]
        names.update({GRADIENT + name: found[x] for name, x in watched.items() if x in found})

    def _find_conditions(
        self, forward: Sequence[Step], loss: Value, weights: Mapping[str, Value]
    ) -> None:
        with self.builder.attributing(Origin(phase="backward")):
            reach, noted = conditions_of_reach(forward, loss), self.recorder.update_conditions
            for name, x in weights.items():
                if condition := both(reach.get(x), noted.get(x)):
                    self.step.conditions[name] = condition

    def _anchor(self, names: dict[str, Value], anchors: Mapping[str, str]) -> None:
        step = self.step
        step.tensor_names = list(dict.fromkeys((*names, *step.tensor_names)))
        for short, long in anchors.items():
            if long not in step.tensor_names:
                raise Error(f"There is no tensor {long!r} to anchor. getTensorNames() lists them.")
            if long in names:
                step.anchors[short] = self._output(f"anchor.{short}", names[long])
            else:
                step.anchors[short] = f"anchor.{short}"
                step.updated_anchors[f"anchor.{short}"] = long.removeprefix(UPDATED)

    def _finish(self, forward_length: int) -> None:
        recorder, step = self.recorder, self.step
        for source in recorder.state.values():
            step.state[source.name] = State(source.host, source.initial)
            if source.alias.version:
                step.changed[source.name] = source.alias.value
        step.reads, step.reads_strides = recorder.reads, recorder.reads_strides
        step.random_state, step.streams = self.builder.random_state, self.builder.streams
        steps, tidying = steps_of(self.builder.graph), Tidying()
        forward, backward = tidying(steps[:forward_length]), tidying(steps[forward_length:])
        tables = (step.outputs, step.changed, step.gradients, step.conditions)
        for table in tables:
            table.update({name: tidying.value(x) for name, x in table.items()})
        needed = [x for table in tables for x in table.values()]
        step.steps = with_recomputation(forward, backward, needed)


def _definition(model: Any) -> Origin:
    """Where `forward` is defined, for errors that concern the whole of it."""
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
    return Origin(source=f"{place}{type(model).__name__}.forward")
