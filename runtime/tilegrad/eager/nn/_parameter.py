"""The tensors that a module trains."""

from __future__ import annotations

from collections.abc import Iterable

from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.errors import InvalidTypeError


class Parameter(Tensor):
    """Shares the storage of `data`. Assigned to a module's attribute, it is registered there."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor | None):
            raise InvalidTypeError(
                f"A Parameter wraps a tensor. Make one of this {type(data).__name__}."
            )
        vars(self).update(vars((Tensor() if data is None else data).detach()))
        self.requires_grad_(requires_grad)._grad = None  # so that a first one adds no attribute

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = None if set_to_none else parameter.grad.detach_().zero_()
