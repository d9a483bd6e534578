"""A graph of Dynamo's as a function to compile, whose results come with their backward pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilegrad.backends.interface import Backend, Executable
from tilegrad.frontends.pytorch import PyTorch
from tilegrad.own_loop.aliasing import Recipe, recipes_for
from tilegrad.own_loop.fx_graphs import Graph
from tilegrad.training.state import State
from tilegrad_compiler.capture.freedom import Freedom, Layout
from tilegrad_compiler.capture.pytorch.recorder import TorchRecorder
from tilegrad_compiler.capture.pytorch.twins import computed_from, layout_of
from tilegrad_compiler.capture.tracing import capture
from tilegrad_compiler.capture.trees import Branch, Constant, Opaque
from tilegrad_compiler.core.assumptions import Condition
from tilegrad_compiler.core.dtypes import BOOL
from tilegrad_compiler.core.symbols import Symbol
from tilegrad_compiler.core.values import Value, full, op
from tilegrad_compiler.graph.nodes import steps_of
from tilegrad_compiler.interrupts import holding_signals
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.halves import Backward, cut_off, viewed_by
from tilegrad_compiler.training.narrowing import narrow_early
from tilegrad_compiler.training.step import TracedStep
from tilegrad_compiler.training.tidying import Tidying


@dataclass(eq=False)
class Joints(Opaque):
    """What the host must know to make a call's results of a program's outputs.

    Those are the values of the recipes and `written`, one that shows the sizes, and what is saved.
    """

    backend: Backend = field(init=False)
    recipes: list[Recipe] = field(default_factory=list)
    written: dict[int, int] = field(default_factory=dict)
    """The output for each argument that is written to with a gradient."""
    assigned: dict[int, Recipe] = field(default_factory=dict)
    """What becomes the `.data` of an argument."""
    count: int = 0
    """Of the outputs before that for the sizes."""
    unknowns: list[str] = field(default_factory=list)
    layouts: dict[int, Layout] = field(default_factory=dict)
    conditions: Sequence[Condition] = ()
    differentiable: list[int] = field(default_factory=list)
    """The outputs that have a seed."""
    learning: list[int | Tensor] = field(default_factory=list)
    """What has a gradient: an argument's position, or a tensor of the graph's own."""
    saved_arguments: dict[int, int] = field(default_factory=dict)
    """For the saved values that are no outputs: by their position, that of the argument."""
    backward: Backward | None = None
    _loaded: dict[tuple[int, ...], Executable] = field(default_factory=dict)

    def backward_for(self, seeded: tuple[int, ...]) -> Executable:
        if seeded not in self._loaded:
            assert self.backward
            self._loaded[seeded] = self.backend.load(self.backward.program(seeded))
        return self._loaded[seeded]


class GraphStep:
    def __init__(self, graph: Graph, backend_for: Callable[[object], Backend]) -> None:
        self.name, self._graph, self._backend_for = "a graph of torch.compile", graph, backend_for
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.signature = inspect.Signature([inspect.Parameter(x, kind) for x in graph.names])
        self.state = State(torch.nn.Module(), PyTorch(), follows_host=True)

    @holding_signals()
    def trace(
        self, call: inspect.BoundArguments, observe: Observer, is_whole: bool, freedom: Freedom
    ) -> TracedStep:
        recorder, joints = TorchRecorder({}), Joints()
        passes = _Passes(recorder, self._graph, joints, call.args)
        run = partial(passes.record, torch.is_grad_enabled())
        step = TracedStep(
            **vars(capture(run, call, recorder, {}, {}, True, freedom)), training=None
        )
        passes.separate(step)
        joints.backend = self._backend_for(step.device)
        if joints.backward and joints.unknowns:  # what lowering assumes must be guarded too
            scalars = tuple(i for i, seed in enumerate(joints.backward.seeds) if not seed.ndim)
            joints.backward_for(scalars or tuple(range(len(joints.differentiable))))
        return step


class _Passes:
    def __init__(
        self, recorder: TorchRecorder, graph: Graph, joints: Joints, real: Sequence[Any]
    ) -> None:
        self._recorder, self._graph, self._joints = recorder, graph, joints
        self._positions = [i for i, x in enumerate(real) if isinstance(x, Tensor)]
        self._seeds: list[Value] = []
        self._gradients: list[Value | None] = []
        self._split = 0
        self._made: list[Value] = []
        """What the graph's tensors hold, but for those that lie in an argument's storage."""

    def record(self, has_gradients: bool, *given: Any) -> list[Any]:
        recorder, joints = self._recorder, self._joints
        with recorder.watcher.running(False):
            args = list(map(self._writable, given))
            with torch.set_grad_enabled(has_gradients):
                results, assigned = self._graph.run(recorder, args)
                if (mode := torch.is_grad_enabled()) != has_gradients:
                    recorder.after_each_call.append(partial(torch.set_grad_enabled, mode))
            recorder.raise_unsupported()
            recipes, outputs = recipes_for(recorder, [*results, *assigned.values()], args)
            joints.recipes = recipes[: len(results)]
            joints.assigned = dict(zip(assigned, recipes[len(results) :], strict=True))
            own = {recorder.alias_of(x[i]) for i in self._positions for x in (given, args)}
            self._made = [x.value for x in recorder.aliases() if x.root not in own]
            for i in self._positions:
                is_written = recorder.alias_of(args[i]).version
                if is_written and args[i].requires_grad and not args[i].is_leaf:
                    joints.written[i] = len(outputs)
                    outputs.append(args[i])
            joints.count = len(outputs)
            self._backward(outputs)
            unknowns = self._unknowns()
            joints.unknowns = [x.text for x in unknowns]
            return [*outputs, recorder.stand_in(op.Identity(full((0, *unknowns), 0, BOOL)))]

    def _writable(self, x: Any) -> Any:
        """A stand-in is a leaf, which autograd would not let the graph write to."""
        recorder = self._recorder
        if not isinstance(x, Tensor) or not x.requires_grad or recorder.is_parameter(x):
            return x
        twin = recorder.stand_in(op.Identity(recorder.read(x)), layout=layout_of(x))
        with recorder.paused():
            recorder.devices.place(twin, recorder.devices.of(x))
            return computed_from([x], [twin])[0]

    def _unknowns(self) -> list[Symbol]:
        recorder = self._recorder
        shown = {
            n.text for x in recorder.arguments for n in x.initial.shape if isinstance(n, Symbol)
        }
        unknowns = (x for x in recorder.builder.assumptions.unknowns if x.replacement is None)
        return [Symbol({(x,): 1}) for x in unknowns if x.text in shown or x.is_data]

    def _backward(self, outputs: Sequence[Any]) -> None:
        recorder, joints, builder = self._recorder, self._joints, self._recorder.builder
        values = [
            recorder.read(y) for y in outputs if isinstance(y, (Tensor, *recorder.number_types))
        ]
        narrow_early(builder.graph, [*values, *recorder.hooks])
        self._split = len(steps_of(builder.graph))
        joints.differentiable = [i for i, y in enumerate(outputs) if getattr(y, "requires_grad", 0)]
        roots = [recorder.read(outputs[i]) for i in joints.differentiable]
        sources = [*zip(self._positions, recorder.arguments, strict=True)]
        sources += [(x.host, x) for x in recorder.state.values()]
        learning = [(owner, x.initial) for owner, x in sources if x.stand_in.requires_grad]
        if roots:
            for root in roots:
                recorder.check_gradient_paths(root)
            self._seeds = [builder.input("seed", y) for y in roots]
            seeds = list(zip(roots, self._seeds, strict=True))
            found = recorder.gradients(seeds, [x for _, x in learning])
            joints.learning = [owner for owner, x in learning if x in found]
            self._gradients = [found[x] for _, x in learning if x in found]

    def _copied(self, made: Iterable[Value], bases: Mapping[Value, Value]) -> set[Value]:
        """Eager code would save the copy, so the host may write to these before the backward pass.

        A weight that is only cast does not count: the same script must run without autocast.
        """
        recorder = self._recorder
        weights = {x.initial for x in recorder.arguments if recorder.is_parameter(x.stand_in)}
        pairs = ((y, bases.get(y, y)) for y in made)
        return {x for y, x in pairs if y.dtype == x.dtype or x not in weights}

    def separate(self, step: TracedStep) -> None:
        """Leaves the step its forward pass, with more results."""
        joints, tidying = self._joints, Tidying()
        joints.layouts = {self._positions[i]: layout for i, layout in step.layouts.items()}
        joints.conditions = step.assumptions.conditions
        names = dict(zip(self._positions, step.arguments, strict=True))
        for i in joints.written:
            step.changed.pop(names[i], None)
        if joints.differentiable:
            forward, backward = (
                tidying(x) for x in (step.steps[: self._split], step.steps[self._split :])
            )
            gradients = [g and tidying.value(g) for g in self._gradients]
            sizes = tidying.value(step.results[-1])
            cut = cut_off(forward, backward, self._seeds, gradients)
            copied = self._copied(map(tidying.value, self._made), viewed_by(forward))
            unchanged = {
                x: i
                for i, name in names.items()
                if name not in step.changed and i not in joints.written
                if (x := step.arguments[name]) not in copied
            }
            joints.backward = cut._replace(saved=[sizes, *cut.saved])
            joints.saved_arguments = {
                j: unchanged[x] for j, x in enumerate(cut.saved, 1) if x in unchanged
            }
            step.results += [x for x in cut.saved if x not in unchanged]
        tree = step.result_tree
        assert isinstance(tree, Branch)
        more = len(step.results) - sum(child is None for _, child in tree.items)
        children = [*(child for _, child in tree.items), *[None] * more, Constant(joints)]
        step.result_tree = tree._replace(items=list(enumerate(children)))
        step.name_results()
        step.finish(len(step.steps))
