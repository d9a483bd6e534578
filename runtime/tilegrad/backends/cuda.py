"""Runs the standard graph on onnxruntime's CUDA provider, on tensors that are on the GPU.

A run puts the new state beside the old, and one copy then stores it. After a fault the two are the
same, so nothing has to wait to know.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from tilegrad.backends import cuda_kernels
from tilegrad.backends.cuda_executable import FAULT, CudaExecutable, Queue
from tilegrad.backends.image import Image
from tilegrad.backends.interface import Backend, Executable
from tilegrad.backends.standard import lower_to_standard
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS, INT64
from tilegrad_compiler.core.values import OPERATORS, Origin, Step, Value, constant, interpreting, op
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import NEXT, Program


class Cuda(Backend):
    def __init__(self, gpu: Gpu, given: Mapping[str, Any] = {}) -> None:
        self._gpu, self._given, self._queue = gpu, given, Queue()
        self.settings = "cuda", gpu.number

    def has_kernel(self, step: Step) -> bool:
        return cuda_kernels.has_kernel(step)

    def lower(self, program: Program, observe: Observer) -> Image:
        graph, faults = program.graph, list[Origin]()
        draws = [y for y in graph.outputs if y.name == RANDOM_STATE + NEXT]
        for y in draws:  # the host counts the steps, and so need not ask
            graph.outputs.remove(y)
        lower_to_standard(graph, self.has_kernel, cuda_kernels.GUARDS, faults)
        if faults:
            graph.outputs[-1].name = FAULT
            _undo_on_a_fault(graph)
        else:
            graph.outputs.pop()
        image = Image.of(graph, program.arguments, list(program.carried.values()))
        causes = {f"{FAULT} {i}": (str(x), x.complaint) for i, x in enumerate(faults, 1)}
        return image._replace(
            failures=image.failures | causes, iterations=program.iterations, carried=program.carried
        )

    def open(self, image: Image) -> Executable:
        providers = [(name, {**self._given, **ours}) for name, ours in self._gpu.providers()]
        return CudaExecutable(image, self._gpu, providers, self._queue)


def _undo_on_a_fault(graph: ir.Graph) -> None:
    """State is then as it was, and float results are NaN. An `If` would make the host wait."""
    state = {f"{x.name}{NEXT}": value_of(x) for x in graph.inputs}
    with interpreting(builder := GraphBuilder(graph)):
        builder.origin = Origin(phase="update")
        is_faulty = value_of(graph.outputs[-1]) > 0
        for i, y in enumerate(list(graph.outputs)[:-1]):
            new, name = value_of(y), str(y.name)
            if name in state or new.dtype in FLOATS:
                old = state.get(name) or constant(math.nan, new.dtype)
                y.name = f"{name}.new"
                graph.outputs[i] = builder.lift(_chosen(is_faulty, old, new))
                graph.outputs[i].name = name


def _chosen(condition: Value, a: Value, b: Value) -> Value:
    if cuda_kernels.is_on_cuda(Step(OPERATORS["Where"], [condition, a, b], {}, [b])):
        return op.Where(condition, a, b)
    wide = (
        FLOAT32
        if b.dtype in FLOATS and b.dtype.itemsize < 4
        else b.dtype
        if b.dtype in FLOATS
        else INT64
    )
    return op.Where(condition, a.cast(wide), b.cast(wide)).cast(b.dtype)
