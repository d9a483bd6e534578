"""One compiled program, and the conditions under which it is right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad.backends.cpu import CpuExecutable, lower_for_cpu
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.options import Options
from tilegrad.session.optimizer import OptimizerLink
from tilegrad.session.state import StateBinding
from tilegrad.session.watch import AttributeWatch
from tilegrad_compiler.capture.trees import unflatten
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import NEXT, HostTensor, Program


def traits(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a trace can learn about tensors."""
    return [(x.shape, x.dtype, x.requires_grad, tuple(x._backward_hooks or ())) for x in tensors]


def _lies_plainly(x: Tensor) -> bool:
    return bool(x.is_contiguous()) and not x.storage_offset()


class Variant:
    def __init__(
        self,
        program: Program,
        frontend: Frontend,
        options: Options,
        link: OptimizerLink | None,
        random_state: NDArray,
        observe: Observer,
    ) -> None:
        graph = program.graph
        written = {str(y.name).removesuffix(NEXT) for y in graph.outputs} & program.state.keys()
        lower_for_cpu(graph, options.native_kernels, observe)
        self._executable = CpuExecutable(graph, frontend.threads())
        slots = {name: slot for name, slot in program.state.items() if self._executable.uses(name)}
        self._binding_arguments = slots, written, frontend, link, random_state
        self._frontend, self.loss_place = frontend, program.loss_place
        self._arguments, self._written_arguments = program.arguments, program.written_arguments
        self._result_tree, self._reads_strides = program.result_tree, program.reads_strides
        self._results = [
            (name, frontend.loss_from_numpy if name == "loss" else frontend.from_numpy)
            for name in program.results
        ]
        self._tensors = [s.tensor for s in program.state.values() if isinstance(s, HostTensor)]
        self._traits = traits(self._tensors)
        self._attributes = AttributeWatch(program.reads)
        self.bind_state()

    def fits_model(self) -> bool:
        return self._attributes.holds() and traits(self._tensors) == self._traits

    def bind_state(self) -> None:
        self._state = StateBinding(*self._binding_arguments)
        self._executable.bind(self._state.arrays)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        frontend = self._frontend
        if self._reads_strides and not all(map(_lies_plainly, (*tensors, *self._tensors))):
            raise Error(
                "The model uses as_strided, so its inputs and weights must be contiguous and "
                "start their storage. Pass x.clone(memory_format=torch.contiguous_format)."
            )
        if not self._state.holds():
            self.bind_state()
        arrays = (np.asarray(frontend.to_numpy(x), order="C") for x in tensors)
        self._executable.bind(dict(zip(self._arguments, arrays, strict=True)))
        self._state.before_run()
        outputs = self._executable.run()
        self._state.after_run()
        for position, name in self._written_arguments.items():
            tensors[position].detach().copy_(frontend.from_numpy(outputs[name]))
        return unflatten(self._result_tree, (wrap(outputs[name]) for name, wrap in self._results))
