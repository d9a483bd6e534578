"""Carries what users add to autograd: functions, module hooks and gradients inside `forward`."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from tilegrad_compiler.autodiff.walk import sum_to
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.core.values import Value, apply, full, op, zeros_like
from tilegrad_compiler.errors import Error


class CustomFunctions:
    """Records an `autograd.Function`'s forward at once, and its backward when it is due."""

    def __init__(self, recorder: StandIns) -> None:
        self.recorder = recorder
        self.contexts: set[Any] = set()

    def apply(self, kind: type, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if active_recorder.get() is not recorder:  # another thread's
            return run(*args, **kwargs)
        args = recorder.faked(args)
        if kind is CheckpointFunction:
            return _inline_checkpoint(*args)
        if kind is private.DirichletSample:  # our sampler has a gradient of its own
            return private.sample_dirichlet(*args)
        sources = {i: recorder.read(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
        # Plain saving, or an enclosing checkpoint would trace its function again in the backward.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            result = run(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        tracked = {i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.grad_fn}
        if not tracked:
            return result
        context = _context_of(next(iter(tracked.values())))
        self.contexts.add(context)
        values: dict[int, Value] = {}
        backward = partial(self._backward, kind.__name__, context, outputs, values, sources)
        operands = (*map(recorder.read, tracked.values()), *sources.values())
        marked = apply("CustomGradient", *operands, results=len(tracked), backward=backward)
        for (i, y), value in zip(tracked.items(), marked, strict=True):
            values[i] = value
            if any(y is x for x in args):  # marked dirty
                recorder.alias_of(y).write(value)
            else:
                recorder.alias_of(y).value = value
        return result

    def _backward(self, *arguments: Any) -> list[Value | None]:
        with self.recorder.watcher.running(True):
            return self._pull_back(*arguments)

    def _pull_back(
        self,
        name: str,
        context: Any,
        outputs: Sequence[Any],
        values: dict[int, Value],
        sources: dict[int, Value],
        gradients: Sequence[Value | None],
    ) -> list[Value | None]:
        recorder, given = self.recorder, dict(zip(values, gradients, strict=True))
        incoming = tuple(
            recorder.stand_in(given.get(i) or zeros_like(recorder.type_of(y)))
            if isinstance(y, Tensor) and (given.get(i) or recorder.wants_zeros.get(context, True))
            else None
            for i, y in enumerate(outputs)
        )
        before, after = private.node_hooks(context)  # a module's backward hooks are these
        outer, recorder.running_backward = recorder.running_backward, (context, values)
        try:
            for hook in before:
                incoming = hook(incoming) or incoming
            outgoing = context.apply(*incoming)
            outgoing = outgoing if isinstance(outgoing, tuple) else (outgoing,)
            if len(outgoing) <= max(sources):
                raise Error(f"{name}.backward must return one gradient for each input.")
            outgoing = tuple(outgoing[i] for i in sources)
            for hook in after:
                outgoing = hook(outgoing, incoming) or outgoing
            return [
                None if g is None else sum_to(recorder.read(g).cast(x.dtype), x, name)
                for g, x in zip(outgoing, sources.values(), strict=True)
            ]
        finally:
            recorder.running_backward = outer


def _context_of(output: Tensor) -> Any:
    if not isinstance(output.grad_fn, BackwardCFunction):
        raise Error("An autograd.Function may not change a view in place. Clone its input first.")
    return output.grad_fn


def _inline_checkpoint(function: Callable[..., Any], preserve_rng: bool, *args: Any) -> Any:
    """As in PyTorch, its weights get no gradient if none of its inputs needs one."""
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
        return function(*args)


def inner_gradients(
    recorder: StandIns,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
    materialize_grads: bool = False,
    is_grads_batched: bool = False,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, by our own backward pass."""
    if is_grads_batched:
        raise Error("is_grads_batched is not supported in `forward`. Loop over the gradients.")
    given = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs
    seeds = []
    for y, g in zip(map(recorder.read, outputs), given or [None] * len(outputs), strict=True):
        if g is None and y.size != 1:
            raise Error("grad can be implicitly created only for scalar outputs")
        seeds.append(
            (y, full(y.shape, 1, y.dtype) if g is None else recorder.read(g).cast(y.dtype))
        )
    wrt = [recorder.read(x) for x in inputs]
    with recorder.calls:  # hooks may run, and PyTorch has turned the mode off for this call
        found = recorder.gradients(seeds, wrt, create_graph)
    results: list[Tensor | None] = []
    for x in wrt:
        if x not in found and not allow_unused:
            raise Error("A differentiated tensor was not used in the graph. Set allow_unused=True.")
        total = found.get(x) or (zeros_like(x) if materialize_grads else None)
        results.append(None if total is None else _gradient_tensor(recorder, total, create_graph))
    return tuple(results)


def _gradient_tensor(recorder: StandIns, g: Value, differentiable: bool) -> Tensor:
    return recorder.differentiable(g) if differentiable else recorder.stand_in(op.StopGradient(g))


def refuse_unrecorded(tensors: Iterable[Tensor], contexts: Container[Any]) -> None:
    """Finds what PyTorch's backward pass would do and ours would not."""
    for node in {x.grad_fn for x in tensors if x.grad_fn is not None}:
        if isinstance(node, BackwardCFunction) and node not in contexts:
            name = type(node).__name__.removesuffix("Backward")
            raise Error(
                f"The autograd.Function {name} was called in a way that cannot be traced. Write "
                f"`{name}.apply(...)` in `forward`, instead of a name that holds `{name}.apply`."
            )
        if not isinstance(node, BackwardCFunction) and any(private.node_hooks(node)):
            raise Error(
                f"A hook on the autograd node {node.name()} cannot be compiled. Use "
                "Tensor.register_hook, or Module.register_full_backward_hook."
            )
