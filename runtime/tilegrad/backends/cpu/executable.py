"""Runs an image on onnxruntime's CPU provider, on the caller's own arrays."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad.backends.cpu.bundling import all_nodes, bundled
from tilegrad.backends.cpu.in_place import DONE
from tilegrad.backends.cpu.layout import Layout
from tilegrad.backends.cpu.library import (
    open_with_library,
    release_memory,
    repeater,
    seconds_in_parallel,
)
from tilegrad.backends.cpu.results import LargeResults
from tilegrad.backends.image import NO_MEMORY, Image
from tilegrad.backends.interface import FAILED, UpdateError
from tilegrad.backends.ports import HOST, Port, copy_of
from tilegrad.backends.sessions import Session, session_options
from tilegrad.backends.timeline import Profile, read_profile
from tilegrad.native import _native
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import has_symbols
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.collectives import REHEARSING

_TINY_ELEMENTS, _PLANNED_ELEMENTS = 2**16, 2**22
_KEPT_LAYOUTS = 128
_KEYS = count(1)
_RUN_OPTIONS = ort.RunOptions()  # quicker to pass than None
_REFUSALS = (
    RuntimeError,
    MemoryError,
    ort.RuntimeException,
    ort.Fail,
    ort.InvalidArgument,
    ort.InvalidGraph,
    ort.NotImplemented,
)


class CpuExecutable:
    """Inputs stay bound from run to run, and state is written in place."""

    def __init__(self, image: Image, threads: int, instruction_set: str | None = None) -> None:
        self.image, self._threads, self._instruction_set = image, threads, instruction_set
        self._bound: dict[str, NDArray] = {}  # onnxruntime holds bare pointers
        arguments, zeros = (
            [Port.of(*x) for x in ports] for ports in (image.arguments, image.zeros)
        )
        self._outputs = [Port.of(name, *like) for name, like in image.outputs.items()]
        self._layout_for = lru_cache(_KEPT_LAYOUTS)(
            partial(Layout, arguments, zeros, self._outputs)
        )
        self._follows_shapes = any(has_symbols(x.shape) for x in arguments)
        self._layout = Layout((), (), (), ())
        self._large_results = LargeResults(instruction_set)
        self._shapes: Sequence[Sequence[int]] | None = None
        self._is_as_last_run = False
        """Whether every operand and result lies where it did."""
        if self._outputs:  # onnxruntime cannot load a graph that does nothing
            self._open()
            if not self._follows_shapes:
                self._lay_out(tuple(x.shape for x in arguments))

    def _open(self, record_in: str = "") -> Session:
        elements = math.inf if self.image.is_symbolic else self.image.elements
        is_tiny = elements < _TINY_ELEMENTS  # a pool and an arena would cost it more
        options = session_options(1 if is_tiny else self._threads)
        # A planned block saves allocations, but is kept for each shape, and has gaps.
        options.enable_mem_pattern = elements < _PLANNED_ELEMENTS
        options.enable_cpu_mem_arena = not is_tiny
        options.enable_profiling, options.profile_file_prefix = bool(record_in), f"{record_in}/step"
        key = next(_KEYS) if is_tiny and not record_in else 0
        try:
            threads = options.intra_op_num_threads
            model = bundled(self.image.model, threads, key, one_by_one=bool(record_in))
            session = open_with_library(model, options, instruction_set=self._instruction_set)
        except _REFUSALS as error:
            raise self._explained("onnxruntime cannot load this step", error) from None
        self._session, self._binding = session, session.io_binding()
        self._repeat = repeater(key, self._instruction_set) if key else None
        self.bind(dict(self._bound))
        for y in self._outputs:  # which settles their order
            self._binding._iobinding.bind_output(y.name, HOST)
        self._bind_small_results()
        return session

    def _lay_out(self, shapes: tuple[Sequence[int], ...]) -> None:
        self._shapes = None
        self._layout = layout = self._layout_for(shapes)
        self.bind(layout.copied | {x.name: np.zeros(x.shape, x.dtype) for x in layout.zeros})
        self._bind_small_results()
        self._shapes = shapes

    def _bind_small_results(self) -> None:
        for y, array in self._layout.small:
            self._bind_result(y, array)
        self._small_results = [(y.name, array) for y, array in self._layout.small if y.name != DONE]

    def _bind_result(self, y: Port, array: NDArray) -> NDArray:
        self._binding._iobinding.bind_output(y.name, HOST, y.number, y.shape, array.ctypes.data)
        return array

    def finish(self) -> None:
        """Each run ends before it returns."""

    def profile(self, runs: int = 10) -> Profile:
        if not self._outputs:
            return Profile({}, {})
        twin = copy.copy(self)
        twin._bound = {name: array.copy() for name, array in self._bound.items()}
        nodes = all_nodes(onnx.ModelProto.FromString(self.image.model).graph)
        kernels = {node.name: node.op_type for node in nodes}
        with TemporaryDirectory() as folder, REHEARSING.using(True):
            session, before = twin._open(record_in=folder), seconds_in_parallel()
            for _ in range(runs):
                twin._run()
            record, parallel = Path(session.end_profiling()), seconds_in_parallel() - before
            return read_profile(record, self.image.layers, kernels, runs, parallel)

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        self._is_as_last_run = False
        for name, array in arrays.items():
            if (number := self.image.inputs.get(name)) is not None:
                bind_input = self._binding._iobinding.bind_input
                bind_input(name, HOST, number, array.shape, array.ctypes.data)
                self._bound[name] = array

    def run(self, arguments: list[Any], to_numpy: Callable[[Any], NDArray]) -> dict[str, NDArray]:
        if not self._outputs:
            return {}
        if self._follows_shapes and (shapes := tuple([x.shape for x in arguments])) != self._shapes:
            self._lay_out(shapes)
        layout = self._layout
        if not (layout.buffers and layout.buffers.fill(arguments)):
            for (name, _, shape, dtype), x in zip(layout.arguments, arguments, strict=True):
                if name in layout.copied:
                    layout.copied[name][...] = to_numpy(x).reshape(shape)
                else:
                    self.bind({name: np.asarray(to_numpy(x), dtype, order="C").reshape(shape)})
        return self._run()

    def _run(self) -> dict[str, NDArray]:
        if not self._session.is_usable:
            self._open()
        is_repeated = self._is_as_last_run and self._repeat and self._repeat()
        results = {} if is_repeated else self._run_session()
        for name, array in self._small_results:
            results[name] = array.copy()
        return results

    def _run_session(self) -> dict[str, NDArray]:
        """Gives the results that have new memory each time."""
        session, layout, results = self._session, self._layout, {}
        try:
            for y, array in self._large_results.for_a_run(layout.large):
                results[y.name] = self._bind_result(y, array)
            if layout.unsized:
                self._forget_unsized_results()
            # The Python wrapper's checks would show in the time of a tiny step.
            session._sess.run_with_iobinding(self._binding._iobinding, _RUN_OPTIONS)
            if layout.unsized:
                allocated = self._binding._iobinding.get_outputs()
                results |= {
                    y.name: copy_of(allocated[i], y.dtype) for i, y in layout.unsized.items()
                }
                self._forget_unsized_results()
        except _REFUSALS as error:
            if (failure := _native.take_host_failure()) is None:
                raise self._explained(FAILED, error) from None
            if not isinstance(failure, Exception) or "a signal's handler" in str(error):
                raise failure from None  # such as Ctrl-C, which is not the step's fault
            if isinstance(failure, UpdateError):
                raise failure from None
            cause = f"{type(failure).__name__}: {failure}"
            raise self._explained(FAILED, error, cause) from failure
        self._is_as_last_run = not results
        return results

    def _forget_unsized_results(self) -> None:
        """Or they would stay in the arena, and the next run would have to fit them."""
        for y in self._layout.unsized.values():
            self._binding._iobinding.bind_output(y.name, HOST)

    def _explained(self, what: str, error: Exception, cause: str = "") -> Error:
        location, cause = self.image.explained(error, cause)
        if cause == NO_MEMORY:
            release_memory()
        return Error(f"{what}: {cause}", location)
