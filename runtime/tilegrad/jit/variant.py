"""One compiled program: runs it on the host's state, and hands back its results."""

from __future__ import annotations

import math
from threading import get_ident
from typing import Any

import numpy as np

from tilegrad.backends.interface import Backend, Executable
from tilegrad.frontends.interface import Tensor
from tilegrad.jit.binding import Binding
from tilegrad.training.state import State
from tilegrad_compiler.capture.trees import unflatten
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.program import Program


def _lies_plainly(x: Tensor) -> bool:
    return bool(x.is_contiguous()) and not x.storage_offset()


class Variant:
    """It keeps nothing of the program's graph or steps."""

    def __init__(
        self,
        program: Program,
        batching: Batching,
        backend: Backend,
        executable: Executable,
        state: State,
    ) -> None:
        step, frontend = program.step, state.frontend
        assert step
        self.executable, self._state, self._frontend = executable, state, frontend
        self._batching, self._outputs = batching, program.outputs
        self._is_plain = batching.iterations == batching.accumulation == batching.replicas == 1
        self._slots = {k: x for k, x in program.state.items() if k in executable.image.inputs}
        self._written = {*step.changed, *step.gradients}
        self._written_arguments, self._anchors = step.written_arguments, step.anchors
        self._result_tree, self._reads_strides = step.result_tree, step.reads_strides
        self._results = [
            (name, frontend.loss_from_numpy if name == "loss" else frontend.from_numpy)
            for name in step.result_names
        ]
        self._types = backend.result_types
        is_direct = self._is_plain and not (step.written_arguments or step.anchors or self._types)
        self._lone_result = self._results[0] if is_direct and step.result_tree is None else None
        self._tensors = [x.host for x in step.state.values()]
        self._running_in = 0
        """The thread that is in a step, if any."""
        self.loss_place, self.tensor_names = step.loss_place, step.tensor_names
        self.result_count = len(step.results)
        self.anchored: dict[str, Tensor] = {}
        """From the latest run."""
        self._bind()

    def _bind(self) -> None:
        binding = Binding(self._slots, self._written, self._state)
        self.executable.bind(binding.arrays)
        self._binding = binding

    def run(self, tensors: list[Tensor]) -> Any:
        if self._running_in == (thread := get_ident()):
            raise Error("An executor cannot be called from inside its own step.")
        if self._reads_strides and not all(map(_lies_plainly, (*tensors, *self._tensors))):
            raise Error(
                "The model uses as_strided, so its inputs and weights must be contiguous and "
                "start their storage. Pass x.clone(memory_format=torch.contiguous_format)."
            )
        if not self._binding.guard.is_untouched() and self._binding.guard.changes():
            self._bind()
        self._binding.before_run()
        try:
            self._running_in = thread
            outputs = self.executable.run(tensors, self._frontend.to_numpy)
            self._binding.after_run()
        except BaseException:
            self._binding.after_interruption()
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
        if types := self._types:
            outputs = {
                k: y.astype(types.get(y.dtype, y.dtype), copy=False) for k, y in outputs.items()
            }
        if not self._is_plain:
            outputs = {name: self._joined(outputs[name], name) for name in self._outputs}
        if self._anchors:
            self.anchored = {
                k: frontend.from_numpy(outputs[name]) for k, name in self._anchors.items()
            }
        return unflatten(self._result_tree, (wrap(outputs[name]) for name, wrap in self._results))

    def _for_each_piece(self, array: NDArray, name: str) -> NDArray:
        """Of the replicas that share an input, the first."""
        chunks, shape = self._batching.chunks, fixed_shape(self._outputs[name].like.shape)
        rounds = array.reshape(
            self._batching.iterations * self._batching.accumulation, len(chunks), *shape
        )
        return rounds[:, [chunks.index(chunk) for chunk in sorted(set(chunks))]]

    def _joined(self, array: NDArray, name: str) -> NDArray:
        """The micro-batches that are asked for, end to end."""
        (_, period), like = self._outputs[name]
        array = np.ascontiguousarray(array[period - 1 :: period]) if period > 1 else array
        shape = fixed_shape(like.shape)
        count = math.prod(array.shape[: array.ndim - len(shape)])
        return array.reshape(shape if count == 1 else (count * math.prod(shape[:1]), *shape[1:]))
