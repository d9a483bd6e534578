"""Lowers a step for a GPU: nearly all of it to launches of our kernels and of NVIDIA's libraries.

onnxruntime's CUDA provider runs those, the loops, and the few operators that are left.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cuda import provider_kernels
from tilegrad.backends.cuda.executable import CudaExecutable
from tilegrad.backends.cuda.expansions import expand_early, expand_late, is_expanded
from tilegrad.backends.cuda.faults import FAULT, Queue
from tilegrad.backends.cuda.generating.formulas import STORE, is_generated
from tilegrad.backends.cuda.generating.launches import generate_kernels
from tilegrad.backends.cuda.library_steps import is_called, use_libraries
from tilegrad.backends.guards import guarding
from tilegrad.backends.image import Image
from tilegrad.backends.interface import Backend, Executable
from tilegrad.backends.standard import lower_to_standard
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Origin, Step, Value, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import DOMAIN, origin_of, value_of
from tilegrad_compiler.passes.cleanup import merge_common_subexpressions, remove_dead_code
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.passes.simplification import simplify
from tilegrad_compiler.training.program import NEXT, Program


class Cuda(Backend):
    def __init__(self, gpu: Gpu, given: Mapping[str, Any] = {}) -> None:
        self._gpu, self._given, self._queue = gpu, given, Queue()
        self.settings = "cuda", gpu.number

    def has_kernel(self, step: Step) -> bool:
        is_ours = is_generated(step) or is_expanded(step) or is_called(step)
        return is_ours or provider_kernels.is_left_to_the_provider(step)

    def lower(self, program: Program, observe: Observer) -> Image:
        graph, faults = program.graph, list[Origin]()
        lower_to_standard(graph, self.has_kernel, _PASSES, faults, _finish)
        if faults:
            graph.outputs[-1].name = FAULT
        else:
            graph.outputs.pop()
        is_update = bool(program.step and (program.step.training or program.step.syncs))
        written = _store_state(graph, bool(faults), is_update)
        _finish(graph)
        image = Image.of(graph, program.arguments, list(program.carried.values()))
        causes = {f"{FAULT} {i}": (str(x), x.complaint) for i, x in enumerate(faults, 1)}
        return image._replace(
            failures=image.failures | causes,
            iterations=program.iterations,
            carried=program.carried,
            written=written,
        )

    def open(self, image: Image) -> Executable:
        providers = [(name, {**self._given, **ours}) for name, ours in self._gpu.providers()]
        return CudaExecutable(image, self._gpu, providers, self._queue)


def _is_right_here(step: Step) -> bool:
    """Our kernels have none of onnxruntime's faults, but a divisor of zero is still an error."""
    return step.operator.name not in ("Div", "Mod") and is_generated(step)


_TIDYING = simplify, merge_common_subexpressions, remove_dead_code
_PASSES = expand_early, *_TIDYING, use_libraries, *_TIDYING, guarding(_is_right_here)


def _finish(graph: ir.Graph) -> None:
    expand_late(graph)
    generate_kernels(graph)
    graph.opset_imports[DOMAIN] = 1


def _store_state(graph: ir.Graph, may_fail: bool, is_update: bool) -> Sequence[str]:
    """After a fault none is written. An update, which is not waited for, then gives NaN."""
    state = {f"{x.name}{NEXT}": x for x in graph.inputs}
    if not (new := [y for y in graph.outputs if y.name in state]):
        return []
    results = [y for y in graph.outputs if y.name not in state]
    with interpreting(builder := GraphBuilder(graph)):
        builder.origin, flags = Origin(phase="update"), list[Value]()
        if may_fail:
            flags.append(op.Equal(value_of(results[-1]), 0))
            for i, y in enumerate(results):
                if is_update and value_of(y).dtype in FLOATS:
                    results[i] = builder.lift(op.Where(flags[0], value_of(y), math.nan))
                    results[i].name, y.name = y.name, f"{y.name}.unchecked"
        for y in new:
            builder.origin = origin_of(node) if (node := y.producer()) else builder.origin
            builder.apply(STORE, [value_of(state[str(y.name)]), value_of(y), *flags], {})
    graph.outputs.clear()
    graph.outputs.extend(results)
    return [str(y.name).removesuffix(NEXT) for y in new]
