"""Runs the standard graph on any of onnxruntime's execution providers.

Each update reads the host's storage, and its new state is written there once it has succeeded, so
neither side is ever stale. The CPU's back end makes the calls: it has the loop over iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from tilegrad.backends import narrow_providers
from tilegrad.backends.cpu.backend import image_of
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.in_place import DONE
from tilegrad.backends.guards import guarding
from tilegrad.backends.image import Image
from tilegrad.backends.interface import FAILED, Backend, Executable, UpdateError
from tilegrad.backends.kernels import has_standard_kernel
from tilegrad.backends.sessions import CPU, Session, open_session, session_options
from tilegrad.backends.standard import lower_to_standard
from tilegrad.backends.timeline import Profile
from tilegrad_compiler.core.dtypes import FLOAT32, HALVES, NDArray
from tilegrad_compiler.core.values import Origin, Step, Value, interpreting
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.operators.host import HostFunction, call_host
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import NEXT, Program

Choice = tuple[str, Mapping[str, Any]]
"""A provider's name and settings."""

_FULL_PRECISION: dict[str, dict[str, Any]] = {"CUDAExecutionProvider": {"use_tf32": 0}}


class Provider(Backend):
    def __init__(self, choices: Sequence[Choice], threads: Callable[[], int]) -> None:
        self.settings, self._choices, self._threads = choices, choices, threads

    def has_kernel(self, step: Step) -> bool:
        """What it lacks falls to the CPU. Unlike the CPU, it may have 16-bit arithmetic."""
        name = self._choices[0][0]
        takes_halves = name not in narrow_providers.NARROW and step.outputs[0].dtype in HALVES
        return has_standard_kernel(step) or (takes_halves and has_standard_kernel(step, name))

    def lower(self, program: Program, observe: Observer) -> Image:
        builder, graph = GraphBuilder(), program.graph
        inputs = {str(x.name): builder.input(str(x.name), value_of(x)) for x in graph.inputs}
        types = {str(y.name): value_of(y) for y in graph.outputs if y.name in program.outputs}
        is_narrow = not narrow_providers.NARROW.isdisjoint(name for name, _ in self._choices)
        guard = guarding(lambda step: is_narrow and step.operator.name == "CumSum")  # no float64
        lower_to_standard(graph, self.has_kernel, [guard], faults := list[Origin]())
        update = _Update(graph, faults, self._choices, self._threads(), list(inputs), list(types))
        types = {k: Value(y.shape, y.dtype) for k, y in types.items()} | {DONE: Value((), FLOAT32)}
        function = HostFunction("A provider", update, list(types.values()), works_in_place=True)
        with interpreting(builder):
            for name, y in zip(types, call_host(function, *inputs.values()), strict=True):
                builder.output(name, y)
        return image_of(replace(program, graph=builder.graph))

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
        self._image = Image.of(graph)
        self._session = _session(self._image.model, choices, threads)

    @holding_ctrl_c()
    def __call__(self, *arrays: NDArray) -> list[NDArray]:
        if not self._session.is_usable:
            raise Error("A provider does not survive a fork. Make the executor in this process.")
        given = dict(zip(self._inputs, arrays, strict=True))
        if self._draws:
            drawn = self._draws.run(None, {RANDOM_STATE: given[RANDOM_STATE]})
            given |= {y.name: x for y, x in zip(self._draws.get_outputs(), drawn, strict=True)}
        found = given | self._run(given)
        if number := int(found[self._flag]):
            fault = self._faults[number - 1]
            raise UpdateError(f"{FAILED}: {fault.complaint}", str(fault))
        for name in self._inputs:
            if name + NEXT in found:
                given[name][...] = found[name + NEXT]
        return [*(found[name] for name in self._results), np.zeros((), FLOAT32)]

    def _run(self, given: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """Binds by address, since onnxruntime knows no numpy type for bfloat16."""
        binding, found = self._session.io_binding(), {}
        for name, number in self._image.inputs.items():
            for provider in self._narrow:
                narrow_providers.refuse_wide_integers(name, given[name], provider)
            binding.bind_input(name, "cpu", 0, number, given[name].shape, given[name].ctypes.data)
        for name, (number, shape) in self._image.outputs.items():
            found[name] = np.empty(shape, ir.DataType(number).numpy())
            binding.bind_output(name, "cpu", 0, number, shape, found[name].ctypes.data)
        try:
            if found:
                self._session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's errors share no base
            raise UpdateError(f"{FAILED}: {error}") from None
        return found


def _session(model: bytes, providers: Sequence[Choice], threads: int) -> Session:
    names, available = [name for name, _ in providers], onnxruntime.get_available_providers()
    if missing := [name for name in names if name not in available]:
        raise Error(
            f"This onnxruntime has no {missing[0]}, only {', '.join(available)}. Install the "
            "build of onnxruntime that has it, in the place of this one."
        )
    options = session_options(threads)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = [(name, _FULL_PRECISION.get(name, {}) | dict(given)) for name, given in providers]
    try:
        session = open_session(model, options, settings)
    except Exception as error:
        raise Error(f"{names[0]} cannot load this step: {error}") from None
    if lost := [name for name in names if name not in session.get_providers()]:
        raise Error(f"{lost[0]} did not start, and onnxruntime would use the CPU in its place.")
    working = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    if names[0] != CPU and working == {CPU}:
        raise Error(f"{names[0]} takes no node of this step, so the CPU would run all of it.")
    return session
