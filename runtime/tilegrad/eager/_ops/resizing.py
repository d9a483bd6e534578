"""Methods that change the shape of the tensor itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.context import grad_enabled, tracing
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.joins import cat
from tilegrad.eager._ops.registry import integers, method
from tilegrad.eager._ops.shaping import flatten, squeeze, t, transpose, unsqueeze, view
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.table import require


def _relaid(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Gives `x` itself the layout of one of its views."""
    x = mode().local(x)
    if grad_enabled.get() and x._requires_grad:
        raise Error("a leaf Variable that requires grad is being used in an in-place operation.")
    require(grad_enabled.get() or x.is_leaf, "A result cannot change its shape under no_grad.")
    new = change(x)
    x._array, x._alias = new._array, new._alias
    if new._node:
        x._set_history(new._node)
    return x


def _publish_relaying(change: Callable[..., Tensor]) -> None:
    def relay(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _relaid(self, lambda x: change(x, *args, **kwargs))

    relay.__doc__ = f"Gives this tensor the layout of its `{change.__name__}`."
    setattr(Tensor, f"{change.__name__}_", relay)


for _change in (t, transpose, squeeze, unsqueeze):
    _publish_relaying(_change)


@method()
def resize_(self: Tensor, *size: Any) -> Tensor:
    """Keeps the leading elements. A tensor that grows gets storage of its own."""
    shape = integers(size)
    require(not self.requires_grad, "cannot resize variables that require grad")
    require(self.is_contiguous(), "resize_ needs a contiguous tensor. Call contiguous() first.")
    if (extra := math.prod(shape) - self.numel()) <= 0:
        return _relaid(self, lambda x: view(view(x, x.numel())[: math.prod(shape)], shape))
    require(not tracing.get(), "A tensor cannot grow in `forward`. Create it with its final size.")
    mode().replace_data(self, view(cat([flatten(self), self.new_zeros(extra)]), shape))
    return self


@method()
def resize_as_(self: Tensor, the_template: Tensor) -> Tensor:
    """`resize_` to the shape of another tensor."""
    return resize_(self, the_template.shape)
