"""Lets the kernel library call a step's Python functions, on onnxruntime's own buffers."""

from __future__ import annotations

import ctypes
from itertools import count, islice
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from tilegrad.backends.ports import array_at, sizes_shown
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import has_symbols
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.graph.nodes import value_of

_sites: WeakValueDictionary[int, CallSite] = WeakValueDictionary()
_WORDS = ctypes.POINTER(ctypes.c_int64)
_ALLOCATOR = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, _WORDS, ctypes.c_size_t
)


class CallSite:
    """One HostCall node. It can be called for as long as this object lives."""

    def __init__(self, node: ir.Node) -> None:
        self._function = node.meta["attributes"]["function"]
        self._inputs = [Value(x.shape, x.dtype) for x in map(value_of, filter(None, node.inputs))]
        self._shapes = [x.shape for x in (*self._inputs, *map(value_of, node.outputs))]
        self._is_symbolic = any(has_symbols(value_of(y).shape) for y in node.outputs)
        node.attributes.clear()
        node.attributes.add(ir.AttrString("text", str(id(self))))
        _sites[id(self)] = self

    def run(self, request: int) -> None:
        """host_call.cpp says what a request holds."""
        words = map(ctypes.cast(request, _WORDS).__getitem__, count())
        allocate, call = _ALLOCATOR(next(words)), next(words)
        inputs = [array_at(next(words), [*islice(words, x.ndim)], x.dtype) for x in self._inputs]
        results = self._function(*inputs if self._function.works_in_place else map(np.copy, inputs))
        if self._is_symbolic:
            self._check(inputs, results)
        for position, y in enumerate(results):
            address = allocate(call, position, (ctypes.c_int64 * y.ndim)(*y.shape), y.ndim)
            if y.size and not address:
                raise MemoryError
            array_at(address or 0, y.shape, y.dtype)[...] = y

    def _check(self, inputs: list[NDArray], results: tuple[NDArray, ...]) -> None:
        if sizes_shown(self._shapes, (x.shape for x in (*inputs, *results))) is None:
            raise self._function.misfit(results)


def dispatch(number: int, request: int) -> None:
    _sites[number].run(request)


def call_sites(graph: ir.Graph) -> list[CallSite]:
    return [CallSite(node) for node in graph.all_nodes() if node.op_type == "HostCall"]
