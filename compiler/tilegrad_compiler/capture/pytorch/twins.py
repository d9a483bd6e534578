"""Fake tensors whose sizes are symbols.

PyTorch is asked about twins of them that have the example's sizes, which gives its types, layouts
and complaints. The sizes of results come from our own rules, so that only those assume anything.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.freedom import Layout, dense_layout
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.numbers import SYMBOLIC, dim_of, sym_int
from tilegrad_compiler.capture.pytorch.types import numpy_type
from tilegrad_compiler.core.shapes import has_symbols, with_symbols
from tilegrad_compiler.core.symbols import example
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error


def is_symbolic(node: Any) -> bool:
    """Whether a symbol is anywhere in an argument."""
    if isinstance(node, Tensor):
        return private.has_symbolic_sizes(node)
    if isinstance(node, (tuple, list, dict)):
        return any(map(is_symbolic, node.values() if isinstance(node, dict) else node))
    return type(node) in SYMBOLIC


def layout_of(x: Tensor) -> Layout:
    shape, strides = (tuple(map(dim_of, sizes)) for sizes in (x.shape, x.stride()))
    return Layout(shape, strides, dim_of(x.storage_offset()))


def laid_out(layout: Layout, dtype: torch.dtype, base: Tensor | None = None) -> Tensor:
    """A fake tensor, in the storage of `base` if there is one."""
    shape, strides, offset = layout
    sizes, steps = list(map(sym_int, shape)), list(map(sym_int, strides))
    return private.fake_tensor_over(base, sizes, steps, sym_int(offset), dtype)


class Twins:
    """Those of one call's arguments."""

    def __init__(self) -> None:
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, node: Any) -> Any:
        if isinstance(node, Tensor):
            return self._of_tensor(node)
        if isinstance(node, (tuple, list)):
            return (list if isinstance(node, list) else tuple)(map(self.of, node))
        if isinstance(node, dict):
            return {key: self.of(item) for key, item in node.items()}
        if isinstance(node, torch.SymFloat):
            return 0.5  # no size follows from it, and it would have to be computed
        return example(dim_of(node)) if isinstance(node, torch.SymInt) else node

    def _of_tensor(self, x: Tensor) -> Tensor:
        for twin, original in self._originals.values():
            if original is x:
                return twin
        twin = laid_out(Layout(*(with_symbols(example, part) for part in layout_of(x))), x.dtype)
        self._originals[id(twin)] = twin, x
        return twin

    def back(self, y: Tensor | None, value: Value | None) -> Tensor | None:
        """What the call on the originals gives, where that on the twins gives `y`."""
        if y is not None and id(y) in self._originals:
            x = self._originals[id(y)][1]
            if with_symbols(example, layout_of(x).shape) != y.shape:
                raise Error("A tensor is resized to a size that is not fixed.")
            return x
        if y is None or value is None or not has_symbols(value.shape):
            return y
        if with_symbols(example, value.shape) != y.shape:  # such as statistics that were not taken
            return y
        return laid_out(dense_layout(value.shape, y.shape, y.stride()), y.dtype)


def unrecorded(operator: private.OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
    """For PyTorch's own bookkeeping. A result with its first operand's sizes keeps the symbols."""
    twins = Twins()
    y, x = operator(*twins.of(args), **twins.of(kwargs)), args[0]
    if not (isinstance(y, Tensor) and isinstance(x, Tensor)):
        return y
    return twins.back(y, Value(layout_of(x).shape, numpy_type(x.dtype)))


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, make: Callable[[], Sequence[Tensor]], *_: Tensor) -> Any:
        return tuple(make())


def computed_from(inputs: Sequence[Tensor], results: Sequence[Any]) -> Sequence[Tensor]:
    """New tensors as autograd would give them, had it seen the operator."""
    linked: Sequence[Tensor] = _Computed.apply(lambda: results, *inputs)  # type: ignore[no-untyped-call]
    return linked
