"""Complex tensors, as rotary embeddings use them: pairs of floats along one more axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.freedom import Layout
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import laid_out, layout_of
from tilegrad_compiler.core.shapes import agree
from tilegrad_compiler.errors import UnsupportedError

aten = torch.ops.aten


def is_complex(node: Any) -> bool:
    if isinstance(node, (tuple, list)):
        return any(map(is_complex, node))
    return node.is_complex() if isinstance(node, Tensor) else isinstance(node, complex)


def has_complex(func: private.OpOverload, args: Sequence[Any]) -> bool:
    return func.overloadpacket in (aten.polar, aten.complex, aten.view_as_complex) or is_complex(
        args
    )


def on_pairs(recorder: StandIns, func: private.OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
    """Says the operator in real ones, which must be recorded meanwhile."""
    name, numbers = private.names_of(func)[0], _Numbers(recorder)
    if name in _MOVES:
        first, *rest = args
        rank = (first[0] if name == "cat" else first).ndim
        pairs = list(map(numbers.pairs, first)) if name == "cat" else numbers.pairs(first)
        return numbers.joined(func(pairs, *_MOVES[name](rank, *rest), **kwargs))
    if name == "view_as_real":
        return aten.alias(numbers.pairs(args[0]))
    if name == "view_as_complex":
        return numbers.joined(aten.alias(args[0]))
    if name == "_to_copy" and (dtype := kwargs.get("dtype") or args[0].dtype).is_complex:
        return numbers.joined(numbers.pairs(args[0]).to(dtype.to_real(), copy=True))
    if name not in _ARITHMETIC or kwargs:
        raise UnsupportedError("on complex numbers")
    makes = name in ("polar", "complex")
    result = _ARITHMETIC[name](*(args if makes else (n for x in args for n in numbers.parts(x))))
    if isinstance(result, Tensor):
        return result
    real, imaginary = result  # which is a number if only a real tensor and a number were added
    return numbers.joined(torch.stack([real, imaginary + torch.zeros_like(real)], -1))


class _Numbers:
    """A complex tensor and its pairs are two faces of one alias."""

    def __init__(self, recorder: StandIns) -> None:
        self._recorder = recorder

    def pairs(self, x: Tensor) -> Tensor:
        shape, strides, offset = layout_of(x)
        layout = Layout((*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset)
        return self._as(x, layout, x.dtype.to_real())

    def joined(self, pairs: Tensor) -> Tensor:
        shape, strides, offset = layout_of(pairs)
        if not agree((*shape[-1:], *strides[-1:]), (2, 1)):
            raise RuntimeError("Tensor must have a last dimension of size 2, with stride 1")
        layout = Layout(shape[:-1], tuple(stride // 2 for stride in strides[:-1]), offset // 2)
        return self._as(pairs, layout, pairs.dtype.to_complex())

    def parts(self, x: Any) -> Sequence[Any]:
        if isinstance(x, Tensor):
            return self.pairs(x).unbind(-1) if x.is_complex() else (x, 0)
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0)

    def _as(self, x: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        self._recorder.bind(twin := laid_out(layout, dtype), self._recorder.alias_of(x))
        return twin


def _axes(count: int, more: int, rank: int, *rest: Any) -> Sequence[Any]:
    """The first `count` arguments are axes, which must not be counted from the end."""
    return *(axis % (rank + more) for axis in rest[:count]), *rest[count:]


_MOVES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(("alias", "clone", "detach", "index"), partial(_axes, 0, 0)),
    **dict.fromkeys(("cat", "index_select", "select", "slice"), partial(_axes, 1, 0)),
    **dict.fromkeys(("view", "_unsafe_view", "expand"), lambda _, size, *rest: ([*size, 2], *rest)),
    "unsqueeze": partial(_axes, 1, 1),
    "transpose": partial(_axes, 2, 0),
    "permute": lambda rank, order: [[*(axis % rank for axis in order), rank]],
}
"""From the rank and the other arguments, to those for pairs."""


def _quotient(a: Any, b: Any, c: Any, d: Any) -> Sequence[Any]:
    return (a * c + b * d) / (square := c * c + d * d), (b * c - a * d) / square


def _product(a: Any, b: Any, c: Any, d: Any) -> Sequence[Any]:
    return a * c - b * d, a * d + b * c


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "complex": lambda a, b: (a, b),
    "polar": lambda length, angle: (length * angle.cos(), length * angle.sin()),
    "add": lambda a, b, c, d: (a + c, b + d),
    "sub": lambda a, b, c, d: (a - c, b - d),
    "mul": _product,
    "div": _quotient,
    "neg": lambda a, b: (-a, -b),
    "exp": lambda a, b: (a.exp() * b.cos(), a.exp() * b.sin()),
    "abs": lambda a, b: torch.linalg.vector_norm(torch.stack([a, b]), dim=0),
    "_conj_physical": lambda a, b: (a, -b),
}
"""On the real and imaginary parts of each operand."""
