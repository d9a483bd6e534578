"""Runs a graph on onnxruntime's CPU provider, on the caller's own arrays."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad.backends import kernels
from tilegrad.backends.host_calls import call_sites
from tilegrad.backends.in_place import write_state_in_place
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Origin, Step
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.checks import to_model
from tilegrad_compiler.graph.nodes import origin_of, value_of
from tilegrad_compiler.passes import loops
from tilegrad_compiler.passes.pipeline import Observer, passes_for, run_passes

_CPU = ort.OrtDevice(ort.OrtDevice.cpu(), ort.OrtDevice.default_memory(), 0)
_FAILED = "The step failed and changed nothing"
_REFUSALS = (RuntimeError, ort.Fail, ort.InvalidArgument, ort.InvalidGraph, ort.NotImplemented)


def lower_for_cpu(graph: ir.Graph, native: bool, observe: Observer) -> None:
    def has_kernel(step: Step) -> bool:
        return kernels.has_standard_kernel(step) or (native and kernels.has_native_kernel(step))

    def lower_loops(graph: ir.Graph) -> None:
        loops.lower_loops(graph, lambda body: run_passes(body, for_bodies, lambda *_: None))

    for_bodies = [*passes_for(has_kernel), lower_loops]
    run_passes(graph, [*passes_for(has_kernel), write_state_in_place, lower_loops], observe)


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CpuExecutable:
    """A lowered graph, loaded. Inputs stay bound from run to run, and state is written in place."""

    def __init__(self, graph: ir.Graph, threads: int, instruction_set: str | None = None) -> None:
        for unused in [x for x in graph.inputs if not x.uses()]:
            graph.inputs.remove(unused)
        self._origins = {str(node.name): origin_of(node) for node in graph.all_nodes()}
        self._inputs = {str(x.name): int(x.dtype or 0) for x in graph.inputs}
        self._outputs = {str(y.name): (int(y.dtype or 0), _type_of(y)) for y in graph.outputs}
        self._bound: dict[str, NDArray] = {}  # onnxruntime holds bare pointers
        options = onnxruntime.SessionOptions()
        # Our passes have done its optimizers' work, and in-place writes must know what it aliases.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = min(threads, allowed_cpus())
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 4  # failures become exceptions
        library = kernels.library_path(instruction_set or kernels.instruction_sets()[0])
        options.register_custom_ops_library(str(library))
        self._call_sites = call_sites(graph, library)
        try:
            self._session = onnxruntime.InferenceSession(
                to_model(graph).SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except _REFUSALS as error:
            raise self._explained("onnxruntime cannot load this step", error) from None
        self._binding = self._session.io_binding()

    def uses(self, name: str) -> bool:
        return name in self._inputs

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        """The arrays must be contiguous. They are read, and state written, at each later run."""
        bind_input = self._binding._iobinding.bind_input
        for name, array in arrays.items():
            if name in self._inputs:
                bind_input(name, _CPU, self._inputs[name], array.shape, array.ctypes.data)
                self._bound[name] = array

    def run(self) -> dict[str, NDArray]:
        """One step. The results are new arrays."""
        results, bind_output = {}, self._binding._iobinding.bind_output
        for name, (element_type, (shape, dtype)) in self._outputs.items():
            results[name] = array = np.empty(shape, dtype)
            bind_output(name, _CPU, element_type, shape, array.ctypes.data)
        try:
            if results:
                self._session.run_with_iobinding(self._binding)
        except _REFUSALS as error:
            for site in self._call_sites:
                if failure := site.failure:
                    site.failure = None
                    if not isinstance(failure, Exception):  # such as Ctrl-C
                        raise failure from None
                    cause = f"{type(failure).__name__}: {failure}"
                    raise self._explained(_FAILED, error, cause) from failure
            raise self._explained(_FAILED, error) from None
        return results

    def _explained(self, what: str, error: Exception, cause: str = "") -> Error:
        text = str(error)
        nodes = re.findall(r"(?:node_\w+_\d+/?)+", text)  # the innermost comes last
        origin = self._origins.get(nodes[-1], Origin()) if nodes else Origin()
        cause = cause or origin.complaint or text.rpartition("Status Message: ")[2]
        if not origin.complaint and re.search(r"(?i)out of (data bounds|range|bounds)", cause):
            cause = f"an index or a label is out of range ({cause.strip()})"
        return Error(f"{what}: {cause}", str(origin))


def _type_of(output: ir.Value) -> tuple[Sequence[int], np.dtype[np.generic]]:
    value = value_of(output)
    return fixed_shape(value.shape), value.dtype
