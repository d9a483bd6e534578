"""Runs an image on onnxruntime's CPU provider, on the caller's own arrays."""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad.backends.cpu import host_calls
from tilegrad.backends.cpu.bundling import bundled
from tilegrad.backends.cpu.in_place import DONE
from tilegrad.backends.image import Image
from tilegrad.backends.interface import FAILED, UpdateError
from tilegrad.backends.sessions import Session, open_session, session_options
from tilegrad.backends.timeline import Profile, read_profile
from tilegrad.native import _native
from tilegrad_compiler.core.dtypes import DType, NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.collectives import REHEARSING

_CPU = ort.OrtDevice(ort.OrtDevice.cpu(), ort.OrtDevice.default_memory(), 0)
_TINY_ELEMENTS, _PLANNED_ELEMENTS = 2**16, 2**22
_SMALL = 16384  # bytes
_REFUSALS = (
    RuntimeError,
    ort.RuntimeException,
    ort.Fail,
    ort.InvalidArgument,
    ort.InvalidGraph,
    ort.NotImplemented,
)


class _Port(NamedTuple):
    name: str
    number: int
    """ONNX's, for the type."""
    shape: tuple[int, ...]
    dtype: DType


def _port(name: str, number: int, shape: Sequence[int]) -> _Port:
    return _Port(name, number, tuple(shape), ir.DataType(number).numpy())


def _is_large(port: _Port) -> bool:
    return math.prod(port.shape) * port.dtype.itemsize > _SMALL


def _zeros(port: _Port) -> NDArray:
    return np.zeros(port.shape, port.dtype)


def library_path(instruction_set: str) -> Path:
    folder = os.environ.get("TILEGRAD_KERNELS") or Path(_native.__file__).parent  # for test builds
    return Path(folder, f"kernels_{instruction_set}.so")


class CpuExecutable:
    """Inputs stay bound from run to run, and state is written in place."""

    def __init__(self, image: Image, threads: int, instruction_set: str | None = None) -> None:
        self._library = library_path(instruction_set or _native.instruction_sets()[0])
        host_calls.connect(self._library)
        self.image, self._threads = image, threads
        self._arguments = [_port(*argument) for argument in image.arguments]
        self._outputs = [_port(name, *like) for name, like in image.outputs.items()]
        self._large_outputs = list(filter(_is_large, self._outputs))
        self._bound: dict[str, NDArray] = {}  # onnxruntime holds bare pointers
        self._copied = {x.name: _zeros(x) for x in self._arguments if not _is_large(x)}
        """Small arguments are quicker to copy than to bind."""
        is_all_copied = len(self._copied) == len(self._arguments)
        self._buffers = _native.Buffers([*self._copied.values()]) if is_all_copied else None
        if self._outputs:  # onnxruntime cannot load a graph that does nothing
            self._open()
            self.bind(self._copied | {x[0]: _zeros(_port(*x)) for x in image.zeros})

    def _open(self, record_in: str = "") -> Session:
        is_tiny = self.image.elements < _TINY_ELEMENTS  # a pool and an arena would cost it more
        options = session_options(1 if is_tiny else self._threads)
        # A planned block saves allocations, but comes on top of the memory of the first run.
        options.enable_mem_pattern = self.image.elements < _PLANNED_ELEMENTS
        options.enable_cpu_mem_arena = not is_tiny
        options.enable_profiling, options.profile_file_prefix = bool(record_in), f"{record_in}/step"
        options.register_custom_ops_library(str(self._library))
        try:
            session = open_session(
                self.image.model if record_in else bundled(self.image.model), options
            )
        except _REFUSALS as error:
            raise self._explained("onnxruntime cannot load this step", error) from None
        self._session, self._binding = session, session.io_binding()
        self.bind(dict(self._bound))
        small = self._bind_results(y for y in self._outputs if not _is_large(y))
        self._done = small.pop(DONE, None)  # unread, but its memory must stay
        self._small_results = list(small.items())
        return session

    def profile(self, runs: int = 10) -> Profile:
        if not self._outputs:
            return Profile({}, {})
        twin = copy.copy(self)
        twin._bound = {name: array.copy() for name, array in self._bound.items()}
        with TemporaryDirectory() as folder, REHEARSING.using(True):
            session = twin._open(record_in=folder)
            for _ in range(runs):
                twin._run()
            return read_profile(Path(session.end_profiling()), self.image.layers, runs)

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        for name, array in arrays.items():
            if (number := self.image.inputs.get(name)) is not None:
                bind_input = self._binding._iobinding.bind_input
                bind_input(name, _CPU, number, array.shape, array.ctypes.data)
                self._bound[name] = array

    def run(self, arguments: list[Any], to_numpy: Callable[[Any], NDArray]) -> dict[str, NDArray]:
        if not self._outputs:
            return {}
        if not (self._buffers and self._buffers.fill(arguments)):
            for (name, _, shape, dtype), x in zip(self._arguments, arguments, strict=True):
                if name in self._copied:
                    self._copied[name][...] = to_numpy(x).reshape(shape)
                else:
                    self.bind({name: np.asarray(to_numpy(x), dtype, order="C").reshape(shape)})
        return self._run()

    def _bind_results(self, outputs: Iterable[_Port]) -> dict[str, NDArray]:
        results, bind_output = {}, self._binding._iobinding.bind_output
        for name, element_type, shape, dtype in outputs:
            results[name] = array = np.empty(shape, dtype)
            bind_output(name, _CPU, element_type, shape, array.ctypes.data)
        return results

    def _run(self) -> dict[str, NDArray]:
        session = self._session if self._session.is_usable else self._open()
        results = self._bind_results(self._large_outputs) if self._large_outputs else {}
        try:
            # The Python wrapper's checks would show in the time of a tiny step.
            session._sess.run_with_iobinding(self._binding._iobinding, None)
        except _REFUSALS as error:
            if (failure := _native.take_host_failure()) is None:
                raise self._explained(FAILED, error) from None
            if not isinstance(failure, Exception) or "a signal's handler" in str(error):
                raise failure from None  # such as Ctrl-C, which is not the step's fault
            if isinstance(failure, UpdateError):
                raise failure from None
            cause = f"{type(failure).__name__}: {failure}"
            raise self._explained(FAILED, error, cause) from failure
        for name, array in self._small_results:
            results[name] = array.copy()
        return results

    def _explained(self, what: str, error: Exception, cause: str = "") -> Error:
        text = str(error)
        nodes = re.findall(
            r"(?:node_\w+_\d+/?(?:then/|otherwise/)?)+", text
        )  # the innermost is last
        location, complaint = self.image.failures.get(nodes[-1] if nodes else "", ("", ""))
        cause = cause or complaint or text.rpartition("Status Message: ")[2]
        if not complaint and re.search(r"(?i)out of (data bounds|range|bounds)", cause):
            is_ours = cause.endswith(" is out of range")
            cause = cause if is_ours else f"an index or a label is out of range ({cause.strip()})"
        if re.search("Failed to allocate|bad_alloc", cause):
            cause = "there is not enough memory. Try a smaller batch, with gradientAccumulation"
        return Error(f"{what}: {cause}", location)
