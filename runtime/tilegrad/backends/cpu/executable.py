"""Runs a graph on onnxruntime's CPU provider, on the caller's own arrays."""

from __future__ import annotations

import copy
import ctypes
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from weakref import WeakSet

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad import _native
from tilegrad.backends.cpu import host_calls
from tilegrad.backends.cpu.bundling import bundled
from tilegrad.backends.cpu.image import Image
from tilegrad.backends.cpu.in_place import DONE
from tilegrad.backends.cpu.timeline import Profile, read_profile
from tilegrad_compiler.core.dtypes import DType, NDArray
from tilegrad_compiler.errors import Error

_CPU = ort.OrtDevice(ort.OrtDevice.cpu(), ort.OrtDevice.default_memory(), 0)
_TINY_ELEMENTS, _PLANNED_ELEMENTS = 2**16, 2**22
_SMALL = 16384  # bytes
_Output = tuple[str, int, tuple[int, ...], DType]
_FAILED = "The update failed and changed nothing"
_REFUSALS = (
    RuntimeError,
    ort.RuntimeException,
    ort.Fail,
    ort.InvalidArgument,
    ort.InvalidGraph,
    ort.NotImplemented,
)


def library_path(instruction_set: str) -> Path:
    folder = os.environ.get("TILEGRAD_KERNELS") or Path(_native.__file__).parent  # for test builds
    return Path(folder, f"kernels_{instruction_set}.so")


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CpuExecutable:
    """A lowered graph, loaded. Inputs stay bound from run to run, and state is written in place."""

    def __init__(
        self, lowered: ir.Graph | Image, threads: int, instruction_set: str | None = None
    ) -> None:
        self._library = library_path(instruction_set or _native.instruction_sets()[0])
        self._call_sites = [] if isinstance(lowered, Image) else host_calls.call_sites(lowered)
        host_calls.connect(self._library)
        self.image = lowered if isinstance(lowered, Image) else Image.of(lowered)
        self._threads, self._inputs = threads, self.image.inputs
        self._outputs = [
            (name, number, shape, ir.DataType(number).numpy())
            for name, (number, shape) in self.image.outputs.items()
        ]
        self._large_outputs = [y for y in self._outputs if math.prod(y[2]) * y[3].itemsize > _SMALL]
        self._buffers: dict[str, NDArray] = {}
        self._bound: dict[str, NDArray] = {}  # onnxruntime holds bare pointers
        self._session: onnxruntime.InferenceSession | None = None
        if self._outputs:  # onnxruntime cannot load a graph that does nothing
            self._open()
        _LOADED.add(self)

    def _open(self, record_in: str = "") -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        # Our passes have done its optimizers' work, and in-place writes must know what it aliases.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # This keeps the graph's own order. The default puts off nodes, whose inputs then pile up.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        # A planned block saves allocations, but comes on top of the memory of the first run.
        options.enable_mem_pattern = self.image.elements < _PLANNED_ELEMENTS
        is_tiny = self.image.elements < _TINY_ELEMENTS  # a pool and an arena would cost it more
        options.intra_op_num_threads = 1 if is_tiny else min(self._threads, allowed_cpus())
        options.enable_cpu_mem_arena = not is_tiny
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 4  # failures become exceptions
        options.enable_profiling, options.profile_file_prefix = bool(record_in), f"{record_in}/step"
        options.register_custom_ops_library(str(self._library))
        model = self.image.model if record_in else bundled(self.image.model)
        try:
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except _REFUSALS as error:
            raise self._explained("onnxruntime cannot load this step", error) from None
        self._session, self._binding = session, session.io_binding()
        self.bind(dict(self._bound))
        small = self._bind_results(y for y in self._outputs if y not in self._large_outputs)
        self._done = small.pop(DONE, None)  # unread, but its memory must stay
        self._small_results = list(small.items())
        return session

    def profile(self, runs: int = 10) -> Profile:
        """Runs a second session on copies of all that is bound, so nothing changes."""
        twin = copy.copy(self)
        twin._bound = {name: array.copy() for name, array in self._bound.items()}
        with TemporaryDirectory() as folder:
            session = twin._open(record_in=folder)
            for _ in range(runs):
                twin.run()
            return read_profile(Path(session.end_profiling()), self.image.layers, runs)

    def _abandon(self) -> None:
        """In a forked child the session's threads are gone, so using or freeing it would hang."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def uses(self, name: str) -> bool:
        return name in self._inputs

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        """The arrays must be contiguous. They are read, and state written, at each later run."""
        for name, array in arrays.items():
            if name in self._inputs:
                bind_input = self._binding._iobinding.bind_input
                bind_input(name, _CPU, self._inputs[name], array.shape, array.ctypes.data)
                self._bound[name] = array

    def feed(self, names: Sequence[str], arrays: Sequence[NDArray]) -> None:
        """Gives the next run its arguments. A small one is quicker to copy than to bind."""
        for name, array in zip(names, arrays, strict=True):
            if (buffer := self._buffers.get(name)) is not None:
                buffer[...] = array
            elif array.nbytes > _SMALL:
                self.bind({name: np.asarray(array, order="C")})
            else:
                self._buffers[name] = np.array(array, order="C")
                self.bind({name: self._buffers[name]})

    def buffers_for(self, names: Sequence[str]) -> _native.Buffers | None:
        """Where `feed` copies these arguments to, if it copies all."""
        buffers = [self._buffers[name] for name in names if name in self._buffers]
        return _native.Buffers(buffers) if len(buffers) == len(names) else None

    def _bind_results(self, outputs: Iterable[_Output]) -> dict[str, NDArray]:
        results, bind_output = {}, self._binding._iobinding.bind_output
        for name, element_type, shape, dtype in outputs:
            results[name] = array = np.empty(shape, dtype)
            bind_output(name, _CPU, element_type, shape, array.ctypes.data)
        return results

    def run(self) -> dict[str, NDArray]:
        """One step. The results are new arrays."""
        if not self._outputs:
            return {}
        session = self._session or self._open()
        results = self._bind_results(self._large_outputs) if self._large_outputs else {}
        try:
            session.run_with_iobinding(self._binding)
        except _REFUSALS as error:
            if (failure := _native.take_host_failure()) is None:
                raise self._explained(_FAILED, error) from None
            if not isinstance(failure, Exception) or "a signal's handler" in str(error):
                raise failure from None  # such as Ctrl-C, which is not the step's fault
            cause = f"{type(failure).__name__}: {failure}"
            raise self._explained(_FAILED, error, cause) from failure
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
        if re.search("Integer (division|modulo) by zero", cause):
            cause = "an integer is divided by zero"
        if re.search("Failed to allocate|bad_alloc", cause):
            cause = "there is not enough memory. Try a smaller batch, with gradientAccumulation"
        return Error(f"{what}: {cause}", location)


_LOADED: WeakSet[CpuExecutable] = WeakSet()


def _abandon_all() -> None:
    for executable in _LOADED:
        executable._abandon()


os.register_at_fork(after_in_child=_abandon_all)
