"""Lets the kernel library call a step's Python functions, on onnxruntime's own buffers."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from tilegrad.native import _native
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed, fixed_shape
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.graph.nodes import value_of

_sites: WeakValueDictionary[int, CallSite] = WeakValueDictionary()


class CallSite:
    """One HostCall node. It can be called for as long as this object lives."""

    def __init__(self, node: ir.Node) -> None:
        self._function = node.meta["attributes"]["function"]
        self._inputs = [_type_of(x) for x in node.inputs if x is not None]
        self._outputs = [_type_of(y) for y in node.outputs]
        shapes = [n for y in self._outputs for n in (y.ndim, *fixed_shape(y.shape))]
        node.attributes.clear()
        node.attributes.add(ir.AttrInt64("function", id(self)))
        node.attributes.add(ir.AttrInt64s("shapes", shapes))
        _sites[id(self)] = self

    def run(self, addresses: Any) -> None:
        arrays = [_array_at(addresses[i], x) for i, x in enumerate(self._inputs + self._outputs)]
        inputs, outputs = arrays[: len(self._inputs)], arrays[len(self._inputs) :]
        given = inputs if self._function.works_in_place else map(np.copy, inputs)
        for output, result in zip(outputs, self._function(*given), strict=True):
            output[...] = result


def _type_of(source: ir.Value) -> Value:
    return Value(value_of(source).shape, value_of(source).dtype)


def _array_at(address: int | None, like: Value) -> NDArray:
    memory: Any = (ctypes.c_char * (fixed(like.size) * like.dtype.itemsize)).from_address(
        address or 0
    )
    return np.frombuffer(memory, like.dtype).reshape(fixed_shape(like.shape))


def _dispatch(number: int, addresses: int) -> None:
    _sites[number].run(ctypes.cast(addresses, ctypes.POINTER(ctypes.c_void_p)))


@cache
def connect(library: Path) -> None:
    ctypes.CDLL(str(library)).SetHostCallback(ctypes.c_void_p(_native.host_callback(_dispatch)))


def call_sites(graph: ir.Graph) -> list[CallSite]:
    return [CallSite(node) for node in graph.all_nodes() if node.op_type == "HostCall"]
