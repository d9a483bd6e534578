"""Traces the forward and backward pass of one micro-batch."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

from tilegrad_compiler.autodiff.walk import downstream, upstream
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.recorder import Recorder, Source
from tilegrad_compiler.capture.tracing import capture
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Origin, Value, current_interpreter, full, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import steps_of
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.boundary import TracedUpdate
from tilegrad_compiler.training.loss import LossMark, choose_loss, noting_losses
from tilegrad_compiler.training.names import GRADIENT, UPDATED, member_names, members, named_values
from tilegrad_compiler.training.narrowing import narrow_early
from tilegrad_compiler.training.optimizers import Training
from tilegrad_compiler.training.step import LossPlace, TracedStep


class StepFunction:
    """Forward, the choice of the loss, and backward. Without `training`, only the first.

    `anchors` are tensors to give too, by the names that they are to have. The model is called in
    the context that `around` makes. `update` is for an optimizer whose step is traced too.
    """

    def __init__(
        self,
        recorder: Recorder,
        model: Any,
        training: Training | None,
        observe: Observer,
        anchors: Mapping[str, str] = {},
        names_have_modules: bool = True,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
        update: Callable[[], object] | None = None,
    ) -> None:
        self._update = TracedUpdate(recorder, update) if update else None
        self._recorder, self._builder, self._model = recorder, recorder.builder, model
        self._training, self._observe, self._anchors = training, observe, anchors
        self._names_have_modules, self._around = names_have_modules, around
        self._marks: list[LossMark] = []
        self._loss: Value | None = None
        self._anchorable: list[str] = []
        self._found: dict[str, Any] = {}
        """What the backward pass adds to the step."""

    def trace(
        self, call: inspect.BoundArguments, has_gradients: bool, is_whole: bool, freedom: Freedom
    ) -> TracedStep:
        """`is_whole` says that the call is no more than this one micro-batch."""
        recorder, model = self._recorder, self._model
        recorder.caller_names = {id(module): path for path, module in model.named_modules()}
        name = type(model).__name__
        recorder.watcher.reach.paths |= {k: x or name for k, x in recorder.caller_names.items()}
        self._narrows = (freedom.data or freedom.reads) and not self._anchors
        function = partial(self._run, has_gradients or bool(self._training))
        traced = capture(
            function, call, recorder, named := members(model), {name: model}, is_whole, freedom
        )
        # Within a call, and in a state file, the new tensor must take the old one's place.
        traced.carried = {k: x for k, x in traced.carried.items() if k in named or not is_whole}
        traced.changed |= traced.carried
        step = TracedStep(**vars(traced), training=self._training, **self._found)
        if self._update:
            self._update.divide(step, is_whole)
        step.name_results(self._loss)
        self._name_anchors(step)
        step.losses = [mark.value for mark in self._marks]
        step.finish(len(self._forward))
        return step

    def _run(self, has_gradients: bool, /, *args: Any, **kwargs: Any) -> Any:
        recorder, model = self._recorder, self._model
        _ = [*model.parameters(), *model.buffers()]  # so that all members are guarded
        before = dict(member_names(model))
        with noting_losses(self._mark), recorder.gradient_mode(has_gradients), self._around():
            returned = model(*args, **kwargs)
        with recorder.watcher.running(False):
            recorder.raise_unsupported()
            self._check_members(before)
            self._after_forward(returned)
            if self._update and self._loss and self._training:
                weights = (x for group in self._training.groups for x in group.parameters)
                self._update.record(self._loss, self._found["gradients"], weights)
        return returned

    def _check_members(self, before: Mapping[str, Any]) -> None:
        recorder, after = self._recorder, dict(member_names(self._model))
        for name in before.keys() - after.keys():
            kind = "Parameter" if recorder.is_parameter(before[name]) else "Buffer"
            raise Error(f"{kind} {name} is removed from the model. Let `forward` leave it there.")
        self._found["reshaped"] = [
            name
            for name, x in before.items()
            if x is not after[name]
            and repr(recorder.type_of(x)) != repr(recorder.type_of(after[name]))
        ]
        for name, x in after.items():
            is_new = recorder.is_stand_in(x) and recorder.is_parameter(x)
            if is_new and recorder.builder.known(recorder.read(x)) is None:
                raise Error(
                    f"`forward` creates the parameter {name}, which no optimizer has. Call the "
                    "model once before making its optimizer, or use a lazy layer."
                )

    def _after_forward(self, returned: Any) -> None:
        recorder, graph = self._recorder, self._builder.graph
        flatten(returned, recorder.tensor_type, tensors := list[Any]())
        results, self._forward = list(map(recorder.read, tensors)), steps_of(graph)
        self._observe("forward", graph)
        inputs = {s.name: s.initial for s in (*recorder.state.values(), *recorder.arguments)}
        arguments = [source.initial for source in recorder.arguments]
        self._names = named_values(self._forward, inputs, arguments, self._names_have_modules)
        if self._training:
            self._loss = self._choose_loss(results, [x.requires_grad for x in tensors])
        if self._narrows:  # an IPU computes what the model says, and an anchor may be anywhere
            looked_at = [*results, *(mark.value for mark in self._marks), *recorder.hooks]
            narrow_early(graph, looked_at)
            self._forward = steps_of(graph)
        if self._training and self._loss:
            self._backward(self._loss, self._training)
            self._observe("backward", graph)

    def _mark(self, tensor: Any, explicit: bool) -> None:
        """A loss inside a loop, a branch or a host call has no value out here."""
        if active_recorder.get() and current_interpreter() is self._builder:
            recorder = self._recorder
            self._marks.append(LossMark(recorder.read(tensor), explicit, str(recorder.here())))

    def _choose_loss(self, results: Sequence[Value], have_paths: Sequence[bool]) -> Value:
        recorder, self._builder.origin = self._recorder, _definition(self._model)
        trainable = {source.name for source in self._trainable()}
        with recorder.paused():
            learning = [x for x in recorder.state.values() if x.stand_in.requires_grad]
            computed = [x for x in learning if x.host.grad_fn is not None]
            strays = [
                x
                for x in learning
                if x.name not in trainable and x.host.requires_grad and x.host.is_leaf
            ]
        weights = [x.initial for x in learning if x.name in trainable or x in (*strays, *computed)]
        loss = choose_loss(self._forward, self._marks, [*compress(results, have_paths)], weights)
        recorder.check_gradient_paths(loss)
        reached = upstream(self._forward, [loss]) if strays or computed else ()
        for source in computed:
            if source.initial in reached:
                raise Error(
                    f"{source.name} was computed from weights outside `forward` and is used inside "
                    "it, so its gradient would be lost. Compute it in `forward`, or detach it.",
                    next((str(s.origin) for s in self._forward if source.initial in s.inputs), ""),
                )
        if names := [x.name for x in strays if x.initial in reached]:
            warnings.warn(
                f"These parameters are in no optimizer group and stay frozen: {', '.join(names)}",
                stacklevel=2,
            )
        among = results if loss in results else [mark.value for mark in self._marks]
        self._found["loss_place"] = LossPlace(among is results, among.index(loss))
        return loss

    def _trainable(self) -> list[Source]:
        known, groups = self._recorder.state, self._training.groups if self._training else ()
        members = (known[id(p)] for group in groups for p in group.parameters if id(p) in known)
        return [source for source in members if source.stand_in.requires_grad]  # as forward left it

    def _backward(self, loss: Value, training: Training) -> None:
        builder, names = self._builder, self._names
        weights = {source.name: source.initial for source in self._trainable()}
        watched = {k: names[k] for k in names if GRADIENT + k in self._anchors.values()}
        seed = full(loss.shape, 1, loss.dtype)
        if training.scales_loss:
            self._found["loss_scale"] = scale = builder.input("loss_scale", Value((), FLOAT32))
            names["finalLossScale"] = op.Identity(scale)
            seed = scale.cast(loss.dtype).expand(*loss.shape)
        found = self._recorder.gradients([(loss, seed)], [*weights.values(), *watched.values()])
        gradients = {name: found[x] for name, x in weights.items() if x in found}
        only_if = {} if self._update else self._recorder.conditions_of(loss, found)
        conditions = {k: only_if[weights[k]] for k in gradients if weights[k] in only_if}
        self._found.update(gradients=gradients, conditions=conditions)
        reached = builder.reached & downstream(steps_of(builder.graph), weights.values())
        self._anchorable += [GRADIENT + k for k, x in names.items() if x in reached]
        self._anchorable += [UPDATED + name for name in gradients]
        names.update({GRADIENT + name: found[x] for name, x in watched.items() if x in found})

    def _name_anchors(self, step: TracedStep) -> None:
        step.tensor_names = list(dict.fromkeys((*self._names, *self._anchorable)))
        for short, long in self._anchors.items():
            if long not in step.tensor_names:
                raise Error(f"There is no tensor {long!r} to anchor. getTensorNames() lists them.")
            if long in self._names:
                step.anchors[short] = step.add_output(f"anchor.{short}", self._names[long])
            else:
                step.anchors[short] = f"anchor.{short}"
                step.updated_anchors[f"anchor.{short}"] = long.removeprefix(UPDATED)


def _definition(model: Any) -> Origin:
    """Where `forward` is defined, for errors that concern the whole of it."""
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
    return Origin(source=f"{place}{type(model).__name__}.forward")
