"""Calls cuBLAS and cuDNN. The numbers here are those of their headers."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from tilegrad_compiler.errors import Error

Launch = Callable[[Sequence[int]], None]
"""Takes the addresses of the operands and then of the results."""
_LARGEST_WORKSPACE = 1 << 30


class Typed(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class _Library:
    prefix: str

    def __init__(self, library: Any) -> None:
        self._library, self._handle = library, c_void_p()

    def _status(self, name: str, *arguments: Any) -> int:
        return int(getattr(self._library, self.prefix + name)(*arguments))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._status(name, *arguments):
            raise Error(f"{self.prefix}{name} has failed with the status {status}.")


def _factors(dtype: str) -> tuple[Any, Any]:
    """Of the new result, and of what was in its place."""
    number = c_double if dtype == "float64" else c_float
    return byref(number(1)), byref(number(0))


def _ints(numbers: Sequence[int]) -> Any:
    if max(numbers) >= 2**31:
        raise Error(f"CUDA's libraries take no size of {max(numbers)}. Use a smaller batch.")
    return (c_int * len(numbers))(*numbers)


class Blas(_Library):
    prefix = "cublas"
    _TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # noqa: RUF012
    _IN_FLOAT32, _IN_FLOAT64, _IN_TF32, _ANY_ALGORITHM, _SUMS_STAY_WIDE = 68, 70, 77, -1, 16

    def __init__(self, library: Any, stream: int, workspace: int, size: int) -> None:
        super().__init__(library)
        self._call("Create_v2", byref(self._handle))
        self._call("SetStream_v2", self._handle, c_void_p(stream))
        self._call("SetWorkspace_v2", self._handle, c_void_p(workspace), c_size_t(size))
        self._call("SetMathMode", self._handle, self._SUMS_STAY_WIDE)

    def product(self, a: Typed, b: Typed, y: Typed, flips: Sequence[bool], tf32: bool) -> Launch:
        """cuBLAS has its matrices by columns, so it computes the transpose: `b` comes first."""
        *batch, rows, columns = y.shape
        sizes = _ints([columns, rows, a.shape[-1 - flips[0]], math.prod(batch)])
        left, right, result = (
            (
                self._TYPES[x.dtype],
                x.shape[-1],
                c_int64(math.prod(x.shape[-2:]) * (len(x.shape) > 2)),
            )
            for x in (a, b, y)
        )
        single = self._IN_TF32 if tf32 and a.dtype == "float32" else self._IN_FLOAT32
        arithmetic = self._IN_FLOAT64 if a.dtype == "float64" else single
        one, zero = _factors(a.dtype)

        def launch(addresses: Sequence[int]) -> None:
            first, second, third = map(c_void_p, addresses)
            self._call(
                "GemmStridedBatchedEx",
                *(self._handle, int(flips[1]), int(flips[0]), *sizes[:3]),
                *(one, second, *right, first, *left, zero, third, *result),
                *(sizes[3], arithmetic, self._ANY_ALGORITHM),
            )

        return launch


class _Candidate(ctypes.Structure):
    _fields_ = (
        *(("algorithm", c_int), ("status", c_int), ("time", c_float), ("memory", c_size_t)),
        *(("is_deterministic", c_int), ("arithmetic", c_int), ("reserved", c_int * 3)),
    )


class Geometry(NamedTuple):
    group: int
    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]


class Dnn(_Library):
    prefix = "cudnn"
    _TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}  # noqa: RUF012
    _CHANNELS_FIRST, _CORRELATION, _TENSOR_CORES, _NO_TENSOR_CORES = 0, 1, 1, 3

    def __init__(self, library: Any, stream: int, workspace: Callable[[int], int]) -> None:
        super().__init__(library)
        self._workspace = workspace
        self._call("Create", byref(self._handle))
        self._call("SetStream", self._handle, c_void_p(stream))

    def convolution(
        self, name: str, tensors: Sequence[Typed], geometry: Geometry, tf32: bool
    ) -> Launch:
        """The name is `Forward`, `BackwardData` or `BackwardFilter`."""
        dtype, weight = tensors[0].dtype, 2 if name == "BackwardFilter" else 1
        described = [self._tensor(x, i == weight) for i, x in enumerate(tensors)]
        order = (1, 0, 2) if name == "BackwardData" else (0, 1, 2)
        first, second, result = (described[i] for i in order)
        windows = self._windows(geometry, dtype, tf32)
        algorithm, size = self._algorithm(name, (self._handle, first, second, windows, result))
        workspace, (one, zero) = c_void_p(self._workspace(size)), _factors(dtype)

        def launch(addresses: Sequence[int]) -> None:
            a, b, y = (c_void_p(addresses[i]) for i in order)
            self._call(
                f"Convolution{name}",
                *(self._handle, one, first, a, second, b, windows),
                *(algorithm, workspace, c_size_t(size), zero, result, y),
            )

        return launch

    def _algorithm(self, name: str, problem: Sequence[Any]) -> tuple[int, int]:
        """The first that cuDNN's rules suggest, so it is the same each time, and its memory."""
        found, count, size = (_Candidate * 16)(), c_int(), c_size_t()
        self._call(f"GetConvolution{name}Algorithm_v7", *problem, len(found), byref(count), found)
        for x in (x for x in found[: count.value] if not x.status):
            asking = f"GetConvolution{name}WorkspaceSize"
            is_possible = not self._status(asking, *problem, x.algorithm, byref(size))
            if is_possible and size.value <= _LARGEST_WORKSPACE:
                return x.algorithm, size.value
        raise Error("cuDNN has no algorithm for this convolution. Try a smaller batch.")

    def _descriptor(self, kind: str) -> c_void_p:
        self._call(f"Create{kind}Descriptor", byref(descriptor := c_void_p()))
        ending = f"Destroy{kind}Descriptor", c_void_p(descriptor.value)
        weakref.finalize(descriptor, self._status, *ending).atexit = False
        return descriptor

    def _tensor(self, x: Typed, is_weight: bool) -> c_void_p:
        """cuDNN has no convolution along one axis, so that gets a second."""
        shape, number = _ints([*x.shape[:2], *_of_two(x.shape[2:], 1)]), self._TYPES[x.dtype]
        descriptor = self._descriptor("Filter" if is_weight else "Tensor")
        name = "SetFilterNdDescriptor" if is_weight else "SetTensorNdDescriptorEx"
        layout = (number, self._CHANNELS_FIRST) if is_weight else (self._CHANNELS_FIRST, number)
        self._call(name, descriptor, *layout, len(shape), shape)
        return descriptor

    def _windows(self, given: Geometry, dtype: str, tf32: bool) -> c_void_p:
        descriptor, pads = self._descriptor("Convolution"), given.pads[: len(given.strides)]
        lists = _of_two(pads, 0), _of_two(given.strides, 1), _of_two(given.dilations, 1)
        sums = self._TYPES["float64" if dtype == "float64" else "float32"]
        settings = len(lists[0]), *map(_ints, lists), self._CORRELATION, sums
        self._call("SetConvolutionNdDescriptor", descriptor, *settings)
        self._call("SetConvolutionGroupCount", descriptor, given.group)
        usual = 0 if tf32 or dtype == "float64" else self._NO_TENSOR_CORES
        self._call(
            "SetConvolutionMathType", descriptor, self._TENSOR_CORES if "16" in dtype else usual
        )
        return descriptor


def _of_two(numbers: Sequence[int], neutral: int) -> list[int]:
    return [neutral] * (2 - len(numbers)) + list(numbers)
