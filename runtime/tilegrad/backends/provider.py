"""Runs the standard graph on any of onnxruntime's execution providers.

Each update reads the host's storage, and its new state is written there once it has succeeded, so
neither side is ever stale. The CPU's back end makes the calls: it has the loop over iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir

from tilegrad.backends import cuda_kernels, narrow_providers
from tilegrad.backends.cpu.backend import image_of
from tilegrad.backends.cpu.bundling import all_nodes
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.in_place import DONE
from tilegrad.backends.cpu.library import open_with_library
from tilegrad.backends.cuda import Cuda
from tilegrad.backends.guards import guarding
from tilegrad.backends.image import Image
from tilegrad.backends.interface import FAILED, Backend, Executable, UpdateError
from tilegrad.backends.kernels import has_standard_kernel
from tilegrad.backends.ports import Port, copy_of, sizes_shown
from tilegrad.backends.sessions import (
    CUDA,
    Choice,
    Session,
    left_to_the_cpu,
    open_on,
    open_session,
    session_options,
)
from tilegrad.backends.standard import lower_to_standard
from tilegrad.backends.timeline import Profile
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import FLOAT32, HALVES, NDArray
from tilegrad_compiler.core.values import Origin, Step, Value, interpreting
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import origin_of, value_of
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.operators.host import HostFunction, call_host
from tilegrad_compiler.passes.faults import SAFEGUARD
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import NEXT, Program


class Provider(Backend):
    def __init__(self, choices: Sequence[Choice], threads: Callable[[], int]) -> None:
        self.settings, self._choices, self._threads = choices, choices, threads

    def has_kernel(self, step: Step) -> bool:
        """What it lacks falls to the CPU. Unlike the CPU, it may have 16-bit arithmetic."""
        if (name := self._choices[0][0]) == CUDA:
            return cuda_kernels.has_kernel(step)
        takes_halves = name not in narrow_providers.NARROW and step.outputs[0].dtype in HALVES
        return has_standard_kernel(step) or (takes_halves and has_standard_kernel(step, name))

    def for_gpu(self, gpu: Gpu) -> Backend:
        name, settings = self._choices[0]
        return Cuda(gpu, settings) if name == CUDA else super().for_gpu(gpu)

    def lower(self, program: Program, observe: Observer) -> Image:
        builder, graph = GraphBuilder(), program.graph
        inputs = {str(x.name): builder.input(str(x.name), value_of(x)) for x in graph.inputs}
        types = {str(y.name): value_of(y) for y in graph.outputs if y.name in program.outputs}
        is_narrow = not narrow_providers.NARROW.isdisjoint(name for name, _ in self._choices)
        guard = guarding(lambda step: is_narrow and narrow_providers.lacks_guard(step))
        guards = cuda_kernels.GUARDS if self._choices[0][0] == CUDA else [guard]
        lower_to_standard(graph, self.has_kernel, guards, faults := list[Origin]())
        update = _Update(graph, faults, self._choices, self._threads(), list(inputs), list(types))
        types = {k: Value(y.shape, y.dtype) for k, y in types.items()} | {DONE: Value((), FLOAT32)}
        function = HostFunction("A provider", update, list(types.values()), works_in_place=True)
        with interpreting(builder):
            for name, y in zip(types, call_host(function, *inputs.values()), strict=True):
                builder.output(name, y)
        return image_of(replace(program, graph=builder.graph))._replace(remarks=update.remarks)

    def open(self, image: Image) -> Executable:
        return _Caller(image, threads=1)


class _Caller(CpuExecutable):
    def profile(self, runs: int = 0) -> Profile:
        raise Error("profile() times the kernels of the default CPU provider alone.")


class _Update:
    def __init__(
        self,
        graph: ir.Graph,
        faults: Sequence[Origin],
        choices: Sequence[Choice],
        threads: int,
        inputs: Sequence[str],
        results: Sequence[str],
    ) -> None:
        self._inputs, self._results, self._draws = inputs, results, None
        self._faults, self._flag = faults, str(graph.outputs[-1].name)
        self._narrow = narrow_providers.NARROW.intersection(name for name, _ in choices)
        for name in self._narrow:
            narrow_providers.refuse_float64(graph, name)
            if draws := narrow_providers.split_off_random_numbers(graph, name):
                self._draws = open_session(Image.of(draws).model, session_options(threads))
        self._image = image = Image.of(graph, [str(x.name) for x in graph.inputs])
        self._safeguards = {x.name for x in graph.all_nodes() if SAFEGUARD in origin_of(x).hints}
        self._ports = [Port.of(*x) for x in image.arguments]
        self._outputs = [Port.of(name, *like) for name, like in image.outputs.items()]
        options = session_options(threads)
        options.enable_mem_pattern = not image.is_symbolic  # it would keep one for each shape
        self._session = open_on(choices, image.model, options, open_with_library)
        self.remarks = image.remarks_on(left_to_the_cpu(self._session))

    @holding_ctrl_c()
    def __call__(self, *arrays: NDArray) -> list[NDArray]:
        if not self._session.is_usable:
            raise Error("A provider does not survive a fork. Make the executor in this process.")
        given = dict(zip(self._inputs, arrays, strict=True))
        if self._draws:
            drawn = self._draws.run(None, {RANDOM_STATE: given[RANDOM_STATE]})
            given |= {y.name: x for y, x in zip(self._draws.get_outputs(), drawn, strict=True)}
        try:
            found = given | self._run(self._session, given)
        except UpdateError:
            if self._safeguards:  # a fault that the run went on after may be to blame
                self._run(self._stopping_session, given)
            raise
        if number := int(found[self._flag]):
            fault = self._faults[number - 1]
            raise UpdateError(f"{FAILED}: {fault.complaint}", str(fault))
        for name in self._inputs:
            if name + NEXT in found:
                given[name][...] = found[name + NEXT]
        return [*(found[name] for name in self._results), np.zeros((), FLOAT32)]

    @cached_property
    def _stopping_session(self) -> Session:
        """On the CPU and without safeguards, a run ends at its first fault."""
        model = onnx.ModelProto.FromString(self._image.model)
        for node in all_nodes(model.graph):
            if node.name in self._safeguards:
                node.input[1] = node.input[2]
        options = session_options()
        options.enable_mem_pattern = False
        return open_with_library(model.SerializeToString(), options)

    def _run(self, session: Session, given: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """Binds by address, since onnxruntime knows no numpy type for bfloat16."""
        binding, found = session.io_binding(), {}
        for name, number in self._image.inputs.items():
            for provider in self._narrow:
                narrow_providers.refuse_wide_integers(name, given[name], provider)
            binding.bind_input(name, "cpu", 0, number, given[name].shape, given[name].ctypes.data)
        sizes = self._sizes_in(given) if self._image.is_symbolic else {}
        for y in self._outputs:
            if sized := y.sized(sizes):
                found[y.name] = array = np.empty(sized.shape, y.dtype)
                binding.bind_output(y.name, "cpu", 0, y.number, sized.shape, array.ctypes.data)
            else:
                binding.bind_output(y.name, "cpu")
        try:
            session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's errors share no base
            location, cause = self._image.explained(error)
            raise UpdateError(f"{FAILED}: {cause}", location) from None
        results = enumerate(self._outputs)
        allocated = binding._iobinding.get_outputs()
        return found | {
            y.name: copy_of(allocated[i], y.dtype) for i, y in results if y.name not in found
        }

    def _sizes_in(self, given: Mapping[str, NDArray]) -> dict[str, int]:
        shapes = (given[x.name].shape for x in self._ports)
        return sizes_shown((x.shape for x in self._ports), shapes) or {}
