"""The methods by which a tensor joins, leaves and starts a backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.nodes import RemovableHandle
from tilegrad.eager._core.tensor import Tensor, Writes
from tilegrad.eager._ops.registry import method, operator
from tilegrad.eager.autograd import _gradients
from tilegrad_compiler.operators.table import require


@method()
def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Adds this tensor's gradients to the leaves. `gradient` seeds one that is no scalar."""
    _gradients.backward(self, gradient, retain_graph, create_graph, inputs=inputs)


@method()
def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Starts or stops the gradients of a leaf."""
    if bool(requires_grad) != mode().local(self).requires_grad:
        require(self.is_leaf, "you can only change requires_grad flags of leaf variables.")
        require(
            self.is_floating_point(), "only Tensors of floating point dtype can require gradients"
        )
        x = mode().local(self)
        x._requires_grad, x._viewed, x._is_opaque = bool(requires_grad), None, False
        mode().flag_changed(x)
    return self


@operator()
def detach(input: Tensor) -> Tensor:
    """Shares the storage, and no gradient flows through it."""
    return mode().detach(mode().local(input))


@method()
def detach_(self: Tensor) -> Tensor:
    """Drops this tensor's history, which makes it a leaf without a gradient."""
    x = mode().local(self)
    require(x._base is None, "Can't detach views in-place. Use detach() instead.")
    x._node, x._output, x._requires_grad, x._backward_hooks = None, 0, False, None
    mode().flag_changed(x)
    return self


@method()
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """`hook(gradient)` sees this tensor's whole gradient, and may return another."""
    require(self.requires_grad, "cannot register a hook on a tensor that doesn't require gradient")
    return RemovableHandle(mode().hooks_of(self), hook)


def _data(self: Tensor) -> Tensor:
    """Like `detach`, but autograd does not notice writes to it."""
    twin = detach(self)
    twin._writes = Writes()
    return twin


def _set_data(self: Tensor, new: Tensor) -> None:
    require(
        new.is_floating_point() or not self.requires_grad,
        "A tensor that requires gradients must keep floating point data.",
    )
    mode().replace_data(mode().local(self), mode().local(new))


Tensor.data = property(_data, _set_data)  # type: ignore[assignment]
