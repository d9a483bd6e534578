"""A loaded graph's inputs and outputs, whose sizes may be unknown until a call shows them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad_compiler.core.dtypes import DType, NDArray
from tilegrad_compiler.core.shapes import Shape
from tilegrad_compiler.core.symbols import Dim, Symbol, evaluated

HOST = ort.OrtDevice(ort.OrtDevice.cpu(), ort.OrtDevice.default_memory(), 0)


class Port(NamedTuple):
    name: str
    number: int
    """ONNX's, for the type."""
    shape: tuple[Any, ...]
    dtype: DType

    @staticmethod
    def of(name: str, number: int, dims: Sequence[int | str]) -> Port:
        shape = tuple(Symbol.parse(dim) if isinstance(dim, str) else dim for dim in dims)
        return Port(name, number, shape, ir.DataType(number).numpy())

    def sized(self, sizes: Mapping[str, int]) -> Port | None:
        """None if only the run can tell."""
        try:
            return self._replace(shape=tuple(_number(dim, sizes) for dim in self.shape))
        except KeyError:
            return None


def _number(dim: Dim, sizes: Mapping[str, int]) -> int:
    return (
        sizes[dim.text] if isinstance(dim, Symbol) and dim.text in sizes else evaluated(dim, sizes)
    )


def sizes_shown(
    declared: Iterable[Shape], actual: Iterable[Sequence[int]]
) -> dict[str, int] | None:
    """By their text, the symbols in these shapes and the unknowns. None if the shapes misfit."""
    pairs = [
        pair for both in zip(declared, actual, strict=True) for pair in zip(*both, strict=True)
    ]
    sizes: dict[str, int] = {}
    for dim, size in pairs:
        if isinstance(dim, Symbol):
            sizes.setdefault(dim.text, size)
            if list(dim.terms) == [dim.unknowns[:1]]:
                sizes.setdefault(dim.unknowns[0].text, size // dim.terms[dim.unknowns[:1]])
    for dim, size in pairs:
        is_open = isinstance(dim, Symbol) and any(x.text not in sizes for x in dim.unknowns)
        if size != (_number if is_open else evaluated)(dim, sizes):
            return None
    return sizes


def array_at(address: int, shape: Sequence[int], dtype: DType) -> NDArray:
    """On memory that is not its own."""
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


def copy_of(result: Any, dtype: DType) -> NDArray:
    """Of one that onnxruntime has allocated. It knows no numpy type for bfloat16."""
    shape = result.shape()
    return array_at(result.data_ptr() if all(shape) else 0, shape, dtype).copy()
