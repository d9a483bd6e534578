"""Runs the standard graph on any of onnxruntime's execution providers."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from tilegrad.backends import narrow_providers
from tilegrad.backends.cpu.executable import allowed_cpus
from tilegrad.backends.cpu.image import Image
from tilegrad.backends.residence import Residence
from tilegrad.backends.standard import lower_to_standard
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_compiler.interrupts import answer_ctrl_c
from tilegrad_compiler.training.program import NEXT, Program

Provider = tuple[str, Mapping[str, Any]]

CPU = "CPUExecutionProvider"
_ON_CUDA = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
_FULL_PRECISION: dict[str, dict[str, Any]] = {"CUDAExecutionProvider": {"use_tf32": 0}}


class ProviderExecutable:
    """Has the interface of `CpuExecutable`. An update never writes where the old state lies."""

    def __init__(
        self,
        program: Program,
        iterations: int,
        providers: Sequence[Provider],
        threads: int,
        residence: Residence,
    ) -> None:
        lower_to_standard(program.graph)
        self._updated = {k + NEXT: k for k in program.state}
        self._draws, self._drawn = None, list[str]()
        for name in narrow_providers.NARROW.intersection(name for name, _ in providers):
            narrow_providers.refuse_float64(program.graph, name)
            if draws := narrow_providers.split_off_random_numbers(program.graph, name):
                self._draws = _session(Image.of(draws).model, [(CPU, {})], threads)
                self._drawn = [str(y.name) for y in draws.outputs]
        self._results = {*program.outputs, *self._updated}
        self.image, self._residence = Image.of(program.graph), residence
        self._arguments, self._carried = program.arguments, program.carried
        self._process = os.getpid()
        self._iterations, self._bound = iterations, dict[str, NDArray]()
        self._session = _session(self.image.model, providers, threads)
        name, settings = providers[0]
        self._device = "cuda" if name in _ON_CUDA else "cpu", int(settings.get("device_id", 0))
        _LOADED.add(self)

    def uses(self, name: str) -> bool:
        return name in self.image.inputs or (name == RANDOM_STATE and bool(self._drawn))

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        self._bound.update(arrays)

    def feed(self, names: Sequence[str], arrays: Sequence[NDArray]) -> None:
        self.bind({name: np.asarray(x, order="C") for name, x in zip(names, arrays, strict=True)})

    def run(self) -> dict[str, NDArray]:
        if os.getpid() != self._process:
            raise Error("A provider does not survive a fork. Make the executor in this process.")
        if self._iterations == 1:
            return self._update(self._bound)
        arrays, turns = dict(self._bound), []
        for i in range(self._iterations):
            arrays |= {name: self._bound[name][i] for name in self._arguments}
            turns.append(results := self._update(arrays))
            arrays |= {before: results[name] for name, before in self._carried.items()}
        stacked = turns[0].keys() - self._carried
        return turns[-1] | {name: np.stack([turn[name] for turn in turns]) for name in stacked}

    def _update(self, arrays: Mapping[str, NDArray]) -> dict[str, NDArray]:
        answer_ctrl_c()
        binding, residence = self._session.io_binding(), self._residence
        drawn = self._draws.run(None, {RANDOM_STATE: arrays[RANDOM_STATE]}) if self._draws else ()
        early = dict(zip(self._drawn, drawn, strict=True))
        given = {**arrays, **early}
        values = [residence.value_of(given[name], self._device) for name in self.image.inputs]
        for name, value in zip(self.image.inputs, values, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name in self.image.outputs:
            binding.bind_output(name, *(self._device if name in self._updated else ()))
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's errors share no base
            raise Error(f"The update failed and changed nothing: {error}") from None
        results: dict[str, OrtValue] = dict(
            zip(self.image.outputs, binding.get_outputs(), strict=True)
        )
        results |= {k: OrtValue.ortvalue_from_numpy(early[k]) for k in early.keys() & self._results}
        new = [(arrays[self._updated[y]], results.pop(y)) for y in self._updated.keys() & results]
        residence.store(new)
        return {name: np.array(value.numpy()) for name, value in results.items()}


_LOADED: WeakSet[ProviderExecutable] = WeakSet()


def _abandon_all() -> None:
    """In a forked child the sessions' threads are gone, so freeing them would hang."""
    for executable in _LOADED:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(executable))


os.register_at_fork(after_in_child=_abandon_all)


def _session(
    model: bytes, providers: Sequence[Provider], threads: int
) -> onnxruntime.InferenceSession:
    names, available = [name for name, _ in providers], onnxruntime.get_available_providers()
    if missing := [name for name in names if name not in available]:
        raise Error(
            f"This onnxruntime has no {missing[0]}, only {', '.join(available)}. Install the "
            "build of onnxruntime that has it, in the place of this one."
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = min(threads, allowed_cpus()), 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = [(name, _FULL_PRECISION.get(name, {}) | dict(given)) for name, given in providers]
    try:
        session = onnxruntime.InferenceSession(model, options, settings, enable_fallback=0)
    except Exception as error:
        raise Error(f"{names[0]} cannot load this step: {error}") from None
    if lost := [name for name in names if name not in session.get_providers()]:
        raise Error(f"{lost[0]} did not start, and onnxruntime would use the CPU in its place.")
    working = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    if names[0] != CPU and working == {CPU}:
        raise Error(f"{names[0]} takes no node of this step, so the CPU would run all of it.")
    return session
