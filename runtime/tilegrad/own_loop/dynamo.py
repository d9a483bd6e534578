"""The back end of `torch.compile`. Autograd joins each graph's two programs to the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.compiled.function import Jitted
from tilegrad.compiled.overlaps import Memory
from tilegrad.compiled.sizes import Declared
from tilegrad.frontends.pytorch import PyTorch
from tilegrad.locking import Locked
from tilegrad.own_loop.fx_graphs import Graph
from tilegrad.own_loop.passes import GraphStep, Joints
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.training.batching import Batching

_FRONTEND = PyTorch()


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Sequence[Any]]:
    """A `mode` is for tuning Inductor, and changes no result."""
    if options:
        raise UsageError(f"The back end tilegrad takes no options, such as {next(iter(options))}.")
    return CompiledGraph(module).run


class CompiledGraph(Locked):
    """It compiles when it is first called, since only then are the tensors real."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self._graph = graph = Graph(module)
        step = GraphStep(graph, lambda device: self.jitted.compiler.backend_for(device))
        self.jitted: Jitted = Jitted(
            step, Cpu(_FRONTEND.threads), Batching(stores=True), None, Declared(graph.free_sizes)
        )

    def run(self, *inputs: Any) -> Sequence[Any]:
        if active_recorder.get() or private.FakeTensor in map(type, inputs):
            results: Sequence[Any] = self._graph.module(*inputs)  # another tracer is at work
            return results
        if private.in_function_transform() or private.in_forward_mode():
            raise Error(
                "A graph that tilegrad has compiled cannot be transformed from outside, as by vmap "
                "or in forward mode. Compile the function that applies the transform."
            )
        args = tuple(inputs[i] for i in self._graph.positions)
        with self._lock:
            self.jitted.function.state.has_claimed = False
            *outputs, joints = self.jitted.run(self.jitted.prepare(args, {})[1])
        outputs, saved = outputs[: joints.count], outputs[joints.count :]
        sizes = _sizes(joints, args, saved[0])
        if joints.backward:
            for place, position in joints.saved_arguments.items():
                saved.insert(place, args[position].detach())  # whose `.data` may be replaced
            learning = (args[x] if isinstance(x, int) else x for x in joints.learning)
            results = [outputs[i] for i in joints.differentiable]
            with torch.enable_grad():
                call = self, joints, results, saved, sizes
                attached = CompiledBackward.apply(call, *learning)  # type: ignore[no-untyped-call]
            for i, y in zip(joints.differentiable, attached, strict=True):
                outputs[i] = y
        if joints.written:
            _write(joints, args, outputs)
        results = [recipe.result(args, outputs, sizes) for recipe in joints.recipes]
        for i, new in [(i, x.result(args, outputs, sizes)) for i, x in joints.assigned.items()]:
            args[i].data = new
        return results

    def gradients(
        self,
        joints: Joints,
        sizes: Mapping[str, int],
        saved: Sequence[Tensor],
        seeds: Sequence[Any],
    ) -> list[Tensor | None]:
        seeded = tuple(i for i, seed in enumerate(seeds) if seed is not None)
        with self._lock:
            count, executable = len(joints.conditions), joints.backward_for(seeded)
            if len(joints.conditions) > count:
                self.jitted.traces.clear()
            for condition in joints.conditions[count:]:
                if not condition.holds(sizes):
                    raise Error(f"The backward pass needs {condition}. Compile with dynamic=False.")
            found = executable.run([*saved, *(seeds[i] for i in seeded)], _FRONTEND.to_numpy)
            executable.finish()
        arrays = (found.get(f"g{i}") for i in range(len(joints.learning)))
        return [None if g is None else _FRONTEND.from_numpy(g) for g in arrays]


class CompiledBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: tuple[Any, ...], *learning: Tensor) -> tuple[Tensor, ...]:
        graph, joints, results, saved, sizes = call
        context.pull_back = lambda saved, seeds: graph.gradients(joints, sizes, saved, seeds)
        context.devices = [x.device for x in learning]
        context.set_materialize_grads(False)
        context.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error(
                "create_graph=True cannot reach into a graph of torch.compile. Leave this model "
                "uncompiled, and compile the whole step with tilegrad.jit."
            )
        pairs = zip(context.pull_back(context.saved_tensors, seeds), context.devices, strict=True)
        return None, *(None if g is None else g.to(device) for g, device in pairs)


def _sizes(joints: Joints, args: Sequence[Any], showing: Tensor) -> dict[str, int]:
    sizes = dict(zip(joints.unknowns, showing.shape[1:], strict=True))
    for i, layout in joints.layouts.items():
        layout.fits(args[i].shape, args[i].stride(), sizes)
    return sizes


def _write(joints: Joints, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    arrays = {
        f"input {i}": _FRONTEND.to_numpy(x) for i, x in enumerate(args) if isinstance(x, Tensor)
    }
    Memory(arrays).require_apart([f"input {i}" for i in joints.written])
    for i, output in joints.written.items():
        with torch.set_grad_enabled(not (args[i].is_leaf and args[i].requires_grad)):
            args[i].copy_(outputs[output])
