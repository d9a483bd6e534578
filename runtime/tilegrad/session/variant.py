"""One compiled program, and the conditions under which it is right."""

from __future__ import annotations

import math
from collections.abc import Mapping
from threading import get_ident
from typing import Any

import numpy as np

from tilegrad._native import Buffers
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.iteration import TURNS
from tilegrad.backends.provider import ProviderExecutable
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.session.state import StateBinding, Stores
from tilegrad.session.watch import TraceWatch
from tilegrad.simulation import Report, executing
from tilegrad_compiler.capture.trees import unflatten
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.program import NEXT, Program
from tilegrad_compiler.training.step import TracedStep


def _lies_plainly(x: Tensor) -> bool:
    return bool(x.is_contiguous()) and not x.storage_offset()


class Variant:
    """Made before the program's graph is lowered, and then given its executable."""

    def __init__(
        self,
        step: TracedStep,
        program: Program,
        batching: Batching,
        periods: Mapping[str, int],
        frontend: Frontend,
    ) -> None:
        self._frontend, self._batching, self._periods = frontend, batching, periods
        self._is_plain = batching.iterations == batching.accumulation == batching.replicas == 1
        self._slots, self._outputs, self._arguments = (
            program.state,
            program.outputs,
            program.arguments,
        )
        self._written = {
            str(y.name).removesuffix(NEXT) for y in program.graph.outputs
        } & program.state.keys()
        types = {x.name: value_of(x) for x in program.graph.inputs}
        self._loop_inputs = {TURNS: np.zeros(batching.iterations, bool)} | {
            name: np.zeros(fixed_shape(types[name].shape), types[name].dtype)
            for name in program.carried.values()
        }
        self._written_arguments, self._anchors = step.written_arguments, step.anchors
        self._result_tree, self._reads_strides = step.result_tree, step.reads_strides
        self._results = [
            (name, frontend.loss_from_numpy if name == "loss" else frontend.from_numpy)
            for name in step.results
        ]
        self._tensors = [state.host for state in step.state.values()]
        self.fits_model = TraceWatch(step.reads, self._tensors).holds
        self._buffers: Buffers | None = None
        self._running_in = 0
        """The thread that is in a step, if any."""
        self.loss_place, self.tensor_names = step.loss_place, step.tensor_names
        self.result_count = len(step.results)
        self.anchored: dict[str, Tensor] = {}
        """From the latest run."""
        self.report: Report | None = None
        self.narrows = False
        """Whether arguments and results are in the types that an IPU has."""

    def load(
        self, executable: CpuExecutable | ProviderExecutable, key: str | None, stores: Stores
    ) -> None:
        self.executable, self.key, self._stores = executable, key, stores
        self._slots = {name: slot for name, slot in self._slots.items() if executable.uses(name)}
        is_direct = self._is_plain and not (
            self._written_arguments or self._anchors or self.narrows
        )
        self._lone_result = self._results[0] if is_direct and self._result_tree is None else None
        executable.bind(self._loop_inputs)
        self.bind_state()

    def bind_state(self) -> None:
        self._state = StateBinding(self._slots, self._written, self._frontend, self._stores)
        self.executable.bind(self._state.arrays)

    def run(self, tensors: list[Tensor]) -> Any:
        if self._running_in == (thread := get_ident()):
            raise Error("An executor cannot be called from inside its own step.")
        if self._reads_strides and not all(map(_lies_plainly, (*tensors, *self._tensors))):
            raise Error(
                "The model uses as_strided, so its inputs and weights must be contiguous and "
                "start their storage. Pass x.clone(memory_format=torch.contiguous_format)."
            )
        if not self._state.holds():
            self.bind_state()
        if not (self._buffers and self._buffers.fill(tensors)):
            self._feed(tensors)
        self._state.before_run()
        try:
            self._running_in = thread
            outputs = self.executable.run()
            self._state.after_run()
        except BaseException:
            self._state.after_interruption()
            raise
        finally:
            self._running_in = 0
        if self._lone_result:
            name, wrap = self._lone_result
            return wrap(outputs[name])
        return self._delivered(outputs, tensors)

    def _delivered(self, outputs: dict[str, NDArray], tensors: list[Tensor]) -> Any:
        frontend = self._frontend
        for position, name in self._written_arguments.items():
            new = self._for_each_piece(outputs[name], name).reshape(tensors[position].shape)
            tensors[position].detach().copy_(frontend.from_numpy(new))
        if self.narrows:
            outputs = {name: executing.as_result(array) for name, array in outputs.items()}
        if not self._is_plain:
            outputs = {name: self._joined(outputs[name], name) for name in self._outputs}
        if self._anchors:
            self.anchored = {
                k: frontend.from_numpy(outputs[name]) for k, name in self._anchors.items()
            }
        return unflatten(self._result_tree, (wrap(outputs[name]) for name, wrap in self._results))

    def _feed(self, tensors: list[Tensor]) -> None:
        arrays = list(map(self._frontend.to_numpy, tensors))
        if self.narrows:
            arrays = list(map(executing.as_argument, arrays))
        if (iterations := self._batching.iterations) > 1:
            arrays = [x.reshape(iterations, len(x) // iterations, *x.shape[1:]) for x in arrays]
        self.executable.feed(self._arguments, arrays)
        if not (self._buffers or self.narrows) and isinstance(self.executable, CpuExecutable):
            self._buffers = self.executable.buffers_for(self._arguments)

    def _for_each_piece(self, array: NDArray, name: str) -> NDArray:
        """Of the replicas that share an input, the first."""
        chunks, shape = self._batching.chunks, fixed_shape(self._outputs[name].like.shape)
        rounds = array.reshape(
            self._batching.iterations * self._batching.accumulation, len(chunks), *shape
        )
        return rounds[:, [chunks.index(chunk) for chunk in sorted(set(chunks))]]

    def _joined(self, array: NDArray, name: str) -> NDArray:
        """The micro-batches that are asked for, end to end."""
        shape, period = fixed_shape(self._outputs[name].like.shape), self._periods[name]
        array = np.ascontiguousarray(array[period - 1 :: period]) if period > 1 else array
        count = math.prod(array.shape[: array.ndim - len(shape)])
        return array.reshape(shape if count == 1 else (count * math.prod(shape[:1]), *shape[1:]))
