"""Carries what users add to autograd: functions, module hooks and gradients inside `forward`."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from tilegrad_compiler.autodiff.walk import sum_to
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.checkpoints import record_reentrant
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.core.shapes import agree
from tilegrad_compiler.core.values import Value, apply, full, zeros_like
from tilegrad_compiler.errors import Error


class CustomFunctions:
    """Records an `autograd.Function`'s forward at once, and its backward when it is due."""

    def __init__(self, recorder: StandIns) -> None:
        self.recorder = recorder
        self.contexts: set[Any] = set()
        self._expected: list[list[Any]] = []
        """Where the context of the call that is starting goes."""

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        def created(context: Any) -> None:
            if self._is_not_ours():
                return
            if self._expected:
                self._expected.pop().append(context)
            else:
                _call_again_by_name(context)

        with (
            private.wrapping_functions(self._apply),
            patch.object(BackwardCFunction, "__init__", created),
        ):
            yield

    def _is_not_ours(self) -> bool:
        """A transform calls the function again when it has unwrapped the tensors."""
        recorder = active_recorder.get()
        return (
            recorder is not self.recorder
            or self.recorder.is_paused
            or private.in_function_transform()
        )

    def _apply(self, kind: type, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if self._is_not_ours():
            return run(*args, **kwargs)
        args = recorder.faked(private.without_dead_wrappers(args))
        if kind is CheckpointFunction:
            return record_reentrant(recorder, *args)
        if kind is private.DirichletSample:  # our sampler has a gradient of its own
            return private.sample_dirichlet(*args)
        sources = {i: recorder.read(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
        self._expected = [created := list[Any]()]
        with private.without_saving_hooks():  # which would hand back detached tensors
            result = run(*args, **kwargs)
        context, outputs = created[0], result if isinstance(result, tuple) else (result,)
        tracked = {i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.grad_fn}
        if not (tracked and context.next_functions):
            return result
        self.contexts.add(context)
        if hooks := private.saving_hooks():
            with recorder.paused():
                for saved in filter(torch.is_tensor, context.saved_tensors):
                    hooks[0](saved)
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


def _call_again_by_name(shell: Any) -> None:
    """For a call that went past `apply`: has its forward make one that does not.

    The outer call then only passes results on. PyTorch looks up the methods after making `shell`.
    """
    kind, needs_gradient = private.function_of(shell), torch.is_grad_enabled()
    takes_context = kind.setup_context is torch.autograd.Function.setup_context
    thread, undo = active_recorder.get(), ExitStack()

    def once(name: str, ours: Callable[..., Any]) -> None:
        def method(*args: Any, **kwargs: Any) -> Any:
            if active_recorder.get() is not thread:
                return original(*args, **kwargs)
            undo.close()
            return ours(*args, **kwargs)

        original = getattr(kind, name)
        undo.enter_context(patch.object(kind, name, staticmethod(method)))

    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(needs_gradient):
            result = kind.apply(*args[takes_context:], **kwargs)
        outputs = list(filter(torch.is_tensor, result if isinstance(result, tuple) else [result]))
        shell.mark_dirty(*(y for y in outputs if any(y is x for x in args)))
        shell.mark_non_differentiable(*(y for y in outputs if not y.requires_grad))
        if not (takes_context or private.in_forward_mode()):  # tangents come from the outer call
            once("setup_context", lambda *_: None)
        return result

    once("forward", forward)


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
    seeds = _seeds(recorder, outputs, grad_outputs)
    wrt = [recorder.read(x) for x in inputs]
    with recorder.calls:  # hooks may run, and PyTorch has turned the mode off for this call
        found = recorder.gradients(seeds, wrt, create_graph)
    results: list[Tensor | None] = []
    for x in wrt:
        if x not in found and not allow_unused:
            raise Error("A differentiated tensor was not used in the graph. Set allow_unused=True.")
        total = found.get(x) or (zeros_like(x) if materialize_grads else None)
        results.append(None if total is None else recorder.gradient_tensor(total, create_graph))
    return tuple(results)


def backward(
    recorder: StandIns,
    tensors: Tensor | Sequence[Tensor],
    gradient: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | dict[str, Tensor] | None = None,
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
) -> None:
    """`Tensor.backward` and `torch.autograd.backward`."""
    if not recorder.leaves:
        raise Error(
            "backward() cannot be called explicitly in `forward`: trainingModel adds the backward "
            "pass. For a gradient inside `forward`, use torch.autograd.grad."
        )
    outputs = _listed(tensors)
    for i, y in enumerate(outputs):
        if not y.requires_grad:
            raise Error(f"element {i} of tensors does not require grad and does not have a grad_fn")
    targets = None if inputs is None else recorder.faked(_listed(inputs))
    if not all(x.requires_grad for x in targets or ()):
        raise Error("can't retain_grad on Tensor that has requires_grad=False")
    seeds = _seeds(recorder, outputs, grad_tensors if gradient is None else gradient)
    with recorder.calls:
        recorder.leaves.backward(seeds, targets, bool(retain_graph), create_graph)


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return list(tensors.values() if isinstance(tensors, dict) else tensors)


def _seeds(recorder: StandIns, outputs: Sequence[Tensor], given: Any) -> list[tuple[Value, Value]]:
    seeds, gradients = [], [None] * len(outputs) if given is None else _listed(given)
    for y, g in zip(map(recorder.read, outputs), gradients, strict=True):
        if g is None and y.size != 1:
            raise Error("grad can be implicitly created only for scalar outputs")
        seed = full(y.shape, 1, y.dtype) if g is None else recorder.read(g).cast(y.dtype)
        if not agree(seed.shape, y.shape):
            raise Error(f"Mismatch in shape: an output is {y}, and its gradient {seed}.")
        seeds.append((y, seed))
    return seeds


def refuse_unrecorded(tensors: Iterable[Tensor], contexts: Container[Any]) -> None:
    """Finds what PyTorch's backward pass would do and ours would not."""
    for node in set(map(private.node_of, tensors)) - {None}:
        if node not in contexts and any(private.node_hooks(node)):
            raise Error(
                f"A hook on the autograd node {node.name()} cannot be compiled. Use "
                "Tensor.register_hook, or Module.register_full_backward_hook."
            )
