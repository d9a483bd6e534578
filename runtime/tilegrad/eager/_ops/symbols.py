"""Python's operator symbols, `in` and truth, for tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.numbers import Free
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops import pointwise
from tilegrad.eager._ops.matrices import matmul
from tilegrad.eager._ops.registry import (
    Operand,
    in_place_form,
    method,
)
from tilegrad_compiler.errors import Error


@method()
def __contains__(self: Tensor, element: Operand) -> bool:
    return bool((self == element).any())


@method()
def __bool__(self: Tensor) -> bool:
    if self.numel() != 1:
        raise Error(f"Boolean value of Tensor with {self.numel()} values is ambiguous")
    return mode().truth(self)


_OPERANDS = (Tensor, int, float, Free, np.generic, np.ndarray)


def _symbol(name: str, body: Callable[..., Tensor], swapped: bool = False) -> None:
    def apply(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return body(other, self) if swapped else body(self, other)

    setattr(Tensor, f"__{name}__", apply)


_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": pointwise.add,
    "sub": pointwise.sub,
    "mul": pointwise.mul,
    "truediv": pointwise.div,
    "floordiv": pointwise.floor_divide,
    "mod": pointwise.remainder,
    "pow": pointwise.pow,
    "and": pointwise.bitwise_and,
    "or": pointwise.bitwise_or,
    "xor": pointwise.bitwise_xor,
    "lshift": pointwise.bitwise_left_shift,
    "rshift": pointwise.bitwise_right_shift,
}
for _name, _body in _ARITHMETIC.items():
    _symbol(_name, _body)
    _symbol(f"r{_name}", _body, swapped=_name not in ("add", "mul"))
    _symbol(f"i{_name}", in_place_form(_body))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _symbol(_name, getattr(pointwise, _name))
_symbol("matmul", matmul)
_symbol("rmatmul", matmul, swapped=True)
_PREFIXES = {"neg": pointwise.neg, "abs": pointwise.abs, "invert": pointwise.bitwise_not}
for _name, _body in {**_PREFIXES, "pos": lambda x: x}.items():
    setattr(Tensor, f"__{_name}__", _body)
