"""The default back end, and the passes that take a step to its kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tilegrad.backends.cpu import host_calls
from tilegrad.backends.cpu.accumulation import ADD_IN_PLACE, accumulate_in_place
from tilegrad.backends.cpu.bundling import read_through_reshapes, supply_sizes
from tilegrad.backends.cpu.casts import move_casts, widen_at_readers
from tilegrad.backends.cpu.channels_last import keep_channels_last
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.forgetting import forget_cheap_values
from tilegrad.backends.cpu.fusion import fuse_elementwise, is_fusable
from tilegrad.backends.cpu.grouped_heads import group_heads
from tilegrad.backends.cpu.heads import interleave_heads
from tilegrad.backends.cpu.in_place import write_state_in_place
from tilegrad.backends.cpu.iteration import TURNS, iterated
from tilegrad.backends.cpu.moves import use_native_moves
from tilegrad.backends.cpu.native import has_native_form, use_native_kernels
from tilegrad.backends.cpu.output_layer import fuse_output_layers
from tilegrad.backends.cpu.packed_heads import pack_heads
from tilegrad.backends.cpu.pooling import pool_before_rectifying
from tilegrad.backends.cpu.thin_products import add_thin_products
from tilegrad.backends.cpu.thinning import STORE_ROW, Thinned, thin_out
from tilegrad.backends.cuda import Cuda
from tilegrad.backends.guards import guarding
from tilegrad.backends.image import Image
from tilegrad.backends.interface import Backend, Executable
from tilegrad.backends.kernels import has_standard_kernel
from tilegrad.backends.sessions import allowed_cpus
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Step, Value
from tilegrad_compiler.graph.nodes import GraphValue
from tilegrad_compiler.operators.updates import UPDATES
from tilegrad_compiler.passes import loops
from tilegrad_compiler.passes.pipeline import Observer, passes_for, run_passes
from tilegrad_compiler.training.program import NEXT, Program


class Cpu(Backend):
    def __init__(self, threads: Callable[[], int] = allowed_cpus, native: bool = True) -> None:
        self._threads, self._native = threads, native
        self.settings = "cpu", native

    def has_kernel(self, step: Step) -> bool:
        return (self._native and _has_native_kernel(step)) or has_standard_kernel(step)

    def for_gpu(self, gpu: Gpu) -> Backend:
        return Cuda(gpu)

    def lower(self, program: Program, observe: Observer) -> Image:
        thinned = thin_out(program) if self._native else []
        lower_for_cpu(program.graph, self._native, observe)
        return image_of(program, thinned)

    def open(self, image: Image) -> Executable:
        return CpuExecutable(image, self._threads())


def image_of(program: Program, thinned: Sequence[Thinned] = ()) -> Image:
    """Of all the iterations of a program that is lowered."""
    graph, zeros = program.graph, []
    if program.iterations > 1 and graph.outputs:
        graph = iterated(graph, program.iterations, program.arguments, program.carried, thinned)
        zeros = [TURNS, *program.carried.values()]
    call_sites = host_calls.call_sites(graph)
    return Image.of(graph, program.arguments, zeros)._replace(call_sites=call_sites)


def lower_for_cpu(graph: ir.Graph, native: bool, observe: Observer) -> None:
    def lower_loops(graph: ir.Graph) -> None:
        loops.lower_loops(graph, lambda body: run_passes(body, for_bodies, lambda *_: None))

    def place_casts(graph: ir.Graph) -> None:
        move_casts(graph)  # again, to cancel those after the kernels that narrow
        widen_at_readers(graph, is_fusable)

    ours = [forget_cheap_values, move_casts, use_native_kernels, keep_channels_last, group_heads]
    ours += [place_casts, fuse_output_layers, interleave_heads, use_native_moves, pack_heads]
    ours += [add_thin_products, accumulate_in_place, fuse_elementwise]
    guard_kernels = guarding(lambda step: native and has_native_form(step))
    passes = [
        *[pool_before_rectifying] * native,
        *passes_for(Cpu(native=native).has_kernel, guard_kernels),
        *ours * native,
    ]
    last = [lower_loops, read_through_reshapes, supply_sizes]
    for_bodies = [*passes, *last]
    run_passes(graph, [*passes, write_state_in_place, *last], observe)


def _has_native_kernel(step: Step) -> bool:
    name, types = step.operator.name, tuple(x and x.dtype for x in step.inputs)
    if name in UPDATES:  # these work in place, so they need the stored state itself
        state = [step.inputs[0], *step.inputs[2:]]
        is_stored = all(isinstance(x, GraphValue) and x.source.is_graph_input() for x in state)
        is_single = types[0] == types[2] == FLOAT32  # the weight and its count
        if not (is_stored and is_single):
            return False
        moments = step.inputs[len(step.inputs) + 2 - len(step.outputs) :]
        return all(map(_is_only_stored, step.outputs, (*state[:2], *moments)))
    return step.operator in (ADD_IN_PLACE, STORE_ROW) or is_fusable(step) or has_native_form(step)


def _is_only_stored(y: Value, old: Value | None) -> bool:
    """In the place of `old`, and nowhere else."""
    if not (isinstance(y, GraphValue) and isinstance(old, GraphValue)):
        return False
    names = [y.source.name] * y.source.is_graph_output()
    names += [node.outputs[0].name for node in y.source.consumers()]
    return names == [f"{old.source.name}{NEXT}"]
