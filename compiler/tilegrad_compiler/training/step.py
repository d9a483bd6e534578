"""Builds the program for one call of a model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tilegrad_compiler.capture.recorder import Recorder, Source
from tilegrad_compiler.capture.trees import flatten, tensor_names, unflatten
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, INT64
from tilegrad_compiler.core.values import Origin, Value, constant, full, interpreting, op
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_compiler.graph.nodes import Traced, steps_of
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.loss import choose_loss
from tilegrad_compiler.training.optimizers import Group, UpdateRule
from tilegrad_compiler.training.program import (
    NEXT,
    HostTensor,
    Hyperparameter,
    LossPlace,
    OptimizerState,
    Program,
    RandomState,
    Slot,
)


def build_step(
    recorder: Recorder,
    model: Any,
    call: inspect.BoundArguments,
    groups: Sequence[Group] | None,
    observe: Observer,
) -> Program:
    """Without `groups`, the step is the forward pass alone."""
    return _Assembly(recorder, observe).build(model, call, groups)


class _Assembly:
    def __init__(self, recorder: Recorder, observe: Observer) -> None:
        self.recorder, self.builder = recorder, recorder.builder
        self.program = Program(self.builder.graph)
        self._observe = observe

    def show(self, stage: str) -> None:
        self._observe(stage, self.builder.graph)

    def build(
        self, model: Any, call: inspect.BoundArguments, groups: Sequence[Group] | None
    ) -> Program:
        recorder, program = self.recorder, self.program
        gradients: dict[Value, Value] = {}
        recorder.prepare(call)
        with recorder.recording():
            arguments = self._feed(call)
            with recorder.gradient_mode(True):
                results = self._results(model(*call.args, **call.kwargs))
            recorder.raise_unsupported()
            loss = None if groups is None else self._loss(results, groups)
            self._emit(results, loss, arguments)
            self.show("forward")
            if loss is not None and groups is not None:
                wrt = [source.initial for source in self._trainable(groups)]
                gradients = recorder.gradients([(loss, full(loss.shape, 1, loss.dtype))], wrt)
                self.show("backward")
        program.reads, program.reads_strides = recorder.reads, recorder.reads_strides
        with interpreting(self.builder):
            if recorder.checks:
                self.builder.output("checks", reduce(op.And, recorder.checks))
            self._carry_state(groups or (), gradients)
        self.show("update")
        return program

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
        self.program.arguments = [source.name for source in sources]
        return sources

    def _results(self, returned: Any) -> list[Value]:
        tensors: list[Any] = []
        self.program.result_tree = flatten(returned, self.recorder.tensor_type, tensors)
        return [self.recorder.read(tensor) for tensor in tensors]

    def _loss(self, results: Sequence[Value], groups: Sequence[Group]) -> Value:
        recorder = self.recorder
        self.builder.origin = _definition(recorder.modules[""])
        recorder.check_gradient_paths()
        learning = [source for source in recorder.state.values() if source.host.requires_grad]
        trainable = {source.name for source in self._trainable(groups)}
        if strays := [source.name for source in learning if source.name not in trainable]:
            warnings.warn(
                f"These parameters are in no optimizer group and stay frozen: {', '.join(strays)}",
                stacklevel=2,
            )
        weights = [source.initial for source in learning]
        loss = choose_loss(steps_of(self.builder.graph), recorder.losses, results, weights)
        among = results if loss in results else [mark.value for mark in recorder.losses]
        self.program.loss_place = LossPlace(among is results, among.index(loss))
        return loss

    def _trainable(self, groups: Sequence[Group]) -> list[Source]:
        known = self.recorder.state
        members = (p for group in groups for p in group.parameters)
        return [known[id(p)] for p in members if id(p) in known and known[id(p)].host.requires_grad]

    def _emit(
        self, results: Sequence[Value], loss: Value | None, arguments: Sequence[Source]
    ) -> None:
        program, output = self.program, self.builder.output
        names = {} if loss is None else {loss: output("loss", loss)}
        for value, name in zip(results, tensor_names(program.result_tree, "output"), strict=True):
            names[value] = names.get(value) or output(name, value)
            program.results.append(names[value])
        for position, source in enumerate(arguments):
            if source.alias.version:
                program.written_arguments[position] = output(
                    f"{source.name}.new", source.alias.read()
                )

    def _carry_state(self, groups: Sequence[Group], gradients: dict[Value, Value]) -> None:
        sources = self.recorder.state
        changed = {key: s.alias.read() for key, s in sources.items() if s.alias.version}
        self.program.state.update({s.name: HostTensor(s.host) for s in sources.values()})
        for number, (rule, parameters) in enumerate(groups):
            settings = [
                self._input(
                    f"optimizer.{number}.{name}", Value((), FLOAT64), Hyperparameter(number, i)
                )
                for i, name in enumerate(rule.hyperparameters)
            ]
            for key in dict.fromkeys(map(id, parameters)):
                if key in sources and (g := gradients.get(sources[key].initial)):
                    weight = changed.get(key, sources[key].initial)
                    changed[key] = self._update(sources[key], weight, g, rule, settings)
        self.builder.origin = Origin(phase="update")
        for key, value in changed.items():
            self.builder.output(sources[key].name + NEXT, value)
        if self.builder.random_state is not None:
            self.program.state[RANDOM_STATE] = RandomState()
            self.builder.output(
                RANDOM_STATE + NEXT, self.builder.random_state + constant([0, 1], INT64)
            )

    def _update(
        self, source: Source, weight: Value, g: Value, rule: UpdateRule, settings: Sequence[Value]
    ) -> Value:
        self.builder.origin = Origin(source.name, phase="update")
        state = [
            self._input(
                f"optimizer.{source.name}.{key}",
                Value((), FLOAT32) if key == "step" else weight,
                OptimizerState(source.host, key),
            )
            for key in rule.state
        ]
        condition = self.recorder.update_conditions.get(source.initial)
        weight, *new_state = rule.apply(weight, g, settings, state, condition)
        for old, new in zip(state, new_state, strict=True):
            self.builder.output(f"{old.source.name}{NEXT}", new)
        return weight

    def _input(self, name: str, like: Value, slot: Slot) -> Traced:
        value = self.builder.input(name, like)
        self.program.state[str(value.source.name)] = slot
        return value


def _definition(model: Any) -> Origin:
    """Where `forward` is defined, for errors that concern the whole of it."""
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
    return Origin(source=f"{place}{type(model).__name__}.forward")
