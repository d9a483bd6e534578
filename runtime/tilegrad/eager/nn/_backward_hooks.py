"""Shows the gradients at a module's boundary to its backward hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilegrad.eager._core.nodes import hooked
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager.autograd.function import Function
from tilegrad_compiler.operators.table import require

Items = tuple[Any, ...]


class BackwardHookFunction(Function):
    @staticmethod
    def forward(ctx: Any, change: Callable[[Items], Items], *tensors: Tensor) -> Any:
        ctx.change = change
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in tensors if not x.requires_grad))
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, *ctx.change(gradients)


def _tapped(items: Items, change: Callable[[Items], Items]) -> Items:
    """The same items. On the way back `change` gets their gradients, with None for the rest."""
    places = [i for i, x in enumerate(items) if isinstance(x, Tensor)]
    count = len(items)

    def by_place(gradients: Items) -> Items:
        given = dict(zip(places, gradients, strict=True))
        changed = change(tuple(given.get(i) for i in range(count)))
        return tuple(changed[i] for i in places)

    new = BackwardHookFunction.apply(by_place, *(items[i] for i in places))
    replacements = dict(zip(places, new, strict=True))
    return tuple(replacements.get(i, x) for i, x in enumerate(items))


def _through(hooks: Sequence[Callable[..., Any]], module: Any, old: Items, *rest: Items) -> Items:
    for hook in hooks:
        if (new := hook(module, old, *rest)) is not None:
            require(len(new) == len(old), f"A hook returned {len(new)} gradients, not {len(old)}.")
            old = tuple(map(hooked, old, new))
    return old


def call_with_backward_hooks(module: Any, run: Callable[[Items], Any], args: Items) -> Any:
    before, after = list(module._backward_pre_hooks.values()), list(module._backward_hooks.values())
    reaches_inputs = any(isinstance(x, Tensor) and x.requires_grad for x in args)
    count = len(args)
    arrived: list[Items] = []

    def at_outputs(gradients: Items) -> Items:
        arrived[:] = [_through(before, module, gradients)]
        passed_on = arrived[0]
        if not reaches_inputs:
            at_inputs((None,) * count)
        return passed_on

    def at_inputs(gradients: Items) -> Items:
        return _through(after, module, gradients, arrived.pop()) if arrived else gradients

    result = run(_tapped(args, at_inputs) if reaches_inputs else args)
    if isinstance(result, Tensor):
        return _tapped((result,), at_outputs)[0]
    require(isinstance(result, tuple), "Backward hooks need a module that returns tensors.")
    items = _tapped(result, at_outputs)
    return type(result)(*items) if hasattr(result, "_fields") else items
