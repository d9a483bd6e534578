"""The `.grad` that a call finds and leaves, where its function calls `backward` itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from tilegrad.compiled.arguments import Arguments
from tilegrad.compiled.guards import Fact, Guard, Test
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad_compiler.capture.leaves import Slot
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.step import TracedStep

_SMALL = 2**16  # bytes


def _tensor(owner: Any, tensors: Sequence[Tensor]) -> Tensor:
    return tensors[owner] if type(owner) is int else owner


def guard_on_gradients(step: TracedStep, arguments: Arguments) -> Guard:
    """A gradient may give way to another, so only whether there is one counts."""
    owners, hosts = (
        [x.owner for x in step.found_gradients],
        {id(x.host) for x in step.state.values()},
    )
    names = {id(x.host): name for name, x in step.state.items()}
    labels = [[*step.arguments][x] if type(x) is int else names[id(x)] for x in owners]

    def now() -> list[str]:
        tensors = arguments.tensors
        if any(type(x) is int and (x >= len(tensors) or id(tensors[x]) in hosts) for x in owners):
            return ["other arguments"] * len(owners)
        found = (_tensor(owner, tensors) for owner in owners)
        return [
            "no leaf" if not x.is_leaf else "None" if x.grad is None else "a tensor" for x in found
        ]

    def watched() -> Test:
        first = now()
        return lambda: now() == first

    facts = [Fact("Gradient", name) for name in labels]
    return Guard(lambda: dict(zip(facts, now(), strict=True)), watched)


class Gradients:
    def __init__(self, step: TracedStep, frontend: Frontend) -> None:
        self._frontend, self._flags = frontend, step.argument_flags
        self._read = [x for x in step.found_gradients if x.name in step.state]
        self._plain, self._others = list[Slot](), list[Slot]()
        for slot in step.left_gradients:
            is_plain = type(slot.owner) is not int and slot.name and slot.owner.is_contiguous()
            is_plain = is_plain and slot.owner.device == (step.device or slot.owner.device)
            (self._plain if is_plain else self._others).append(slot)
        read = {id(x.owner) for x in self._read}
        unread = (x for x, _ in self._plain if id(x) not in read and not step.reads)
        self._dropped = [x for x in unread if x.nbytes > _SMALL]
        """Those go before the run, as in eager code, unless another trace may have to take over."""

    def prepare(self, hosts: dict[str, Tensor], tensors: Sequence[Tensor]) -> bool:
        """Puts the present gradients among the state. Says whether any is another."""
        for weight in self._dropped:
            weight.grad = None
        has_moved = False
        for owner, name in self._read:
            if (gradient := _tensor(owner, tensors).grad) is not hosts[name]:
                hosts[name], has_moved = gradient, True
        return has_moved

    def leave(self, outputs: Mapping[str, NDArray], tensors: Sequence[Tensor]) -> None:
        from_numpy = self._frontend.from_numpy
        for weight, name in self._plain:
            weight.grad = from_numpy(outputs[name])
        for position in self._flags:
            tensors[position].requires_grad_(self._flags[position])
        for owner, name in self._others:  # PyTorch's fused optimizers rely on like layouts
            x, empty_like = _tensor(owner, tensors), self._frontend.library.empty_like
            x.grad = empty_like(x.detach()).copy_(from_numpy(outputs[name])) if name else None


def with_dead_end(library: ModuleType, result: Tensor) -> Tensor:
    """For one that has a `grad_fn` in eager code. Without any, a gradient could be lost unseen."""
    return _dead_end(library)(library.ones((), requires_grad=True), [result])


@cache
def _dead_end(library: ModuleType) -> Any:
    class CompiledStep(library.autograd.Function):  # type: ignore[misc,name-defined]
        @staticmethod
        def forward(context: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
            return hidden[0]

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> None:
            raise Error(
                "A gradient has reached a result of tilegrad.jit, and cannot go on into it. Call "
                "backward() inside the function, or detach the result. To compile the model "
                'alone, use torch.compile(model, backend="tilegrad").'
            )

    return CompiledStep.apply
