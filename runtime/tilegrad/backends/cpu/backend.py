"""The default back end."""

from __future__ import annotations

from collections.abc import Callable

from tilegrad.backends.cpu import host_calls
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.iteration import TURNS, iterated
from tilegrad.backends.cpu.lowering import has_native_kernel, lower_for_cpu
from tilegrad.backends.image import Image
from tilegrad.backends.interface import Backend, Executable
from tilegrad.backends.kernels import has_standard_kernel
from tilegrad.backends.sessions import allowed_cpus
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import Program


class Cpu(Backend):
    def __init__(self, threads: Callable[[], int] = allowed_cpus, native: bool = True) -> None:
        self._threads, self._native = threads, native
        self.settings = "cpu", native

    def has_kernel(self, step: Step) -> bool:
        return (self._native and has_native_kernel(step)) or has_standard_kernel(step)

    def lower(self, program: Program, observe: Observer) -> Image:
        lower_for_cpu(program.graph, self._native, observe)
        return image_of(program)

    def open(self, image: Image) -> Executable:
        return CpuExecutable(image, self._threads())


def image_of(program: Program) -> Image:
    """Of all the iterations of a program that is lowered."""
    graph, zeros = program.graph, []
    if program.iterations > 1 and graph.outputs:
        graph = iterated(graph, program.iterations, program.arguments, program.carried)
        zeros = [TURNS, *program.carried.values()]
    call_sites = host_calls.call_sites(graph)
    return Image.of(graph, program.arguments, zeros)._replace(call_sites=call_sites)
