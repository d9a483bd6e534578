"""Holds gradients against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from tilegrad.eager._core.tensor import Tensor, over
from tilegrad.eager.autograd._gradients import grad
from tilegrad_compiler.core.dtypes import FLOAT64, NDArray
from tilegrad_compiler.errors import Error, InvalidValueError

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


class GradcheckError(Error):
    """A gradient differs from its finite differences."""


def _tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, (tuple, list)) else (items,)


def _variables(items: Sequence[Any]) -> list[Tensor]:
    return [x for x in items if isinstance(x, Tensor) and x.requires_grad]


def _floats(results: Any) -> list[Tensor]:
    return [y for y in _tuple(results) if isinstance(y, Tensor) and y.is_floating_point()]


def _flat(tensors: Sequence[Tensor]) -> NDArray:
    return np.concatenate([np.zeros(0), *(y._array.astype(FLOAT64).ravel() for y in tensors)])


def _numerical(evaluate: Callable[[], NDArray], x: Tensor, eps: float, rows: int) -> NDArray:
    jacobian = np.zeros((rows, x.numel()))
    for column, index in enumerate(np.ndindex(x.shape)):
        centre = x._array[index]
        try:
            x._array[index] = centre + eps
            above = evaluate()
            x._array[index] = centre - eps
            jacobian[:, column] = (above - evaluate()) / (2 * eps)
        finally:
            x._array[index] = centre
    return jacobian


def _analytical(outputs: Sequence[Tensor], variables: Sequence[Tensor]) -> NDArray:
    """A row for each element of the outputs, and a column for each of the variables."""
    rows = np.zeros((sum(y.numel() for y in outputs), sum(x.numel() for x in variables)))
    elements = ((y, index) for y in outputs for index in np.ndindex(y.shape))
    for row, (y, index) in zip(rows, elements, strict=True):
        if y.requires_grad:
            seed = np.zeros(y.shape, y._array.dtype)
            seed[index] = 1
            row[:] = _flat(grad(y, variables, over(seed), True, materialize_grads=True))
    return rows


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Compares the whole Jacobian of `func`, at the inputs that need a gradient."""
    inputs = _tuple(inputs)
    if not (variables := _variables(inputs)):
        raise InvalidValueError("gradcheck expects at least one input tensor to require gradient")
    if any(x._array.dtype != FLOAT64 for x in variables):
        warnings.warn("gradcheck will likely fail on inputs that are not float64.", stacklevel=2)
    edges = np.cumsum([x.numel() for x in variables])[:-1]
    outputs = _floats(func(*inputs))
    # Outputs without a gradient are meant so, unless all are: then the function must be constant.
    checked = [y.requires_grad or not _variables(outputs) for y in outputs]

    def evaluate() -> NDArray:
        return _flat(list(compress(_floats(func(*inputs)), checked)))

    jacobians = np.split(_analytical(list(compress(outputs, checked)), variables), edges, axis=1)
    for i, (x, analytical) in enumerate(zip(variables, jacobians, strict=True)):
        numerical = _numerical(evaluate, x, eps, len(analytical))
        if not np.allclose(analytical, numerical, rtol, atol):
            if not raise_exception:
                return False
            raise GradcheckError(
                f"Jacobian mismatch with respect to input {i},\nnumerical:\n{numerical}\n"
                f"analytical:\n{analytical}"
            )
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """`gradcheck` of the backward pass, in the inputs and in `grad_outputs`."""
    inputs = _tuple(inputs)
    if grad_outputs is None:
        outputs = _variables(_tuple(func(*inputs)))
        grad_outputs = [y.new_empty(y.shape).uniform_(-1, 1).requires_grad_() for y in outputs]

    def gradients(*both: Any) -> Any:
        given, seeds = both[: len(inputs)], both[len(inputs) :]
        outputs = _variables(_tuple(func(*given)))
        return grad(outputs, _variables(given), seeds, create_graph=True, materialize_grads=True)

    both = (*inputs, *_tuple(grad_outputs))
    return gradcheck(
        gradients, both, eps=eps, atol=atol, rtol=rtol, raise_exception=raise_exception
    )
