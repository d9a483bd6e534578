"""A compiled function: which of its programs fits a call, and compiling one when none does."""

from __future__ import annotations

import inspect
import time
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tilegrad.backends import interface
from tilegrad.backends.interface import Backend
from tilegrad.frontends.interface import Tensor
from tilegrad.jit.arguments import Arguments
from tilegrad.jit.assumptions import guards_of
from tilegrad.jit.disk_cache import DiskCache, key_of
from tilegrad.jit.garbage import collecting_at_the_end
from tilegrad.jit.guards import Change, Guards
from tilegrad.jit.variant import Variant
from tilegrad.logs import logger
from tilegrad.training.state import State
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.tracing import tracing_lock
from tilegrad_compiler.capture.trees import with_tensors
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.assembly import assemble
from tilegrad_compiler.training.batching import Batching, first_piece
from tilegrad_compiler.training.program import Program
from tilegrad_compiler.training.step import TracedStep
from tilegrad_sim.report.report import Report

MOST_VARIANTS = 16
_MOST_EXPLAINED, _MOST_CAUSES = 100, 3


class Function(Protocol):
    name: str
    signature: inspect.Signature
    state: State

    def trace(self, call: inspect.BoundArguments, observe: Observer) -> TracedStep:
        """`call` is one micro-batch."""


class Compiled(NamedTuple):
    guards: Guards
    variant: Variant
    key: str | None
    """In the disk cache."""
    report: Report | None


class Jitted:
    def __init__(
        self,
        function: Function,
        backend: Backend,
        batching: Batching,
        cache: DiskCache | None = None,
    ) -> None:
        self.function, self.backend, self.batching = function, backend, batching
        self.cache = cache or DiskCache()
        self.arguments = Arguments(function.signature, function.state.frontend.library.Tensor)
        self.programs: deque[Compiled] = deque(maxlen=MOST_VARIANTS)
        """The one used last comes first."""
        self.compilation_seconds = 0.0
        self._compilations = 0
        self._history: deque[str] = deque(maxlen=_MOST_EXPLAINED)

    def lower(self, call: inspect.BoundArguments, observe: Observer = lambda *_: None) -> Program:
        """The one road from a call to a program."""
        library, pieces = self.function.state.frontend.library, self.batching.call_pieces
        types = {
            getattr(library, lacking.name): getattr(library, instead.name)
            for lacking, instead in self.backend.argument_types.items()
        }

        def example(x: Tensor, name: str) -> Tensor:
            x = first_piece(x, name, pieces=pieces)
            return x.detach().to(types[x.dtype]) if x.dtype in types else x

        step = self.function.trace(with_tensors(call, library.Tensor, example), observe)
        observe("update", (program := assemble(step, self.batching)).graph)
        return program

    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Variant, list[Tensor]]:
        """The program for a call, and the call's tensors."""
        tensors, programs = self.arguments.take(args, kwargs), self.programs
        if not programs or programs[0].guards.broken():
            with tracing_lock:  # another thread's trace has its stand-ins in the model for a while
                changes = [program.guards.changes() for program in programs]
            if [] in changes:
                programs.remove(found := programs[changes.index([])])
                programs.appendleft(found)
            else:
                with collecting_at_the_end():
                    self.add_program(min(changes, key=len, default=[]), interface.unobserved)
        return programs[0].variant, tensors

    def add_program(self, causes: Sequence[Change], observe: Observer) -> None:
        """For the latest arguments. `causes` are what keeps the nearest program from serving."""
        self.programs.appendleft(self.compile(self.arguments.bound(), observe))
        self._compilations += 1
        why = "".join(f"\n  {cause}" for cause in causes[:_MOST_CAUSES])
        self._history.append(f"Program {self._compilations}, at {current_origin({})}{why}")
        if self._compilations == MOST_VARIANTS + 1:
            warnings.warn(
                f"{self.function.name} has been compiled {self._compilations} times. Pad to a few "
                f"shapes, and pass changing numbers as tensors. The latest cause:{why}",
                stacklevel=5,
            )

    def compile(self, call: inspect.BoundArguments, observe: Observer) -> Compiled:
        backend, state, started = self.backend, self.function.state, time.perf_counter()
        program = self.lower(call, observe)
        assert program.step
        with tracing_lock:
            guards = Guards([self.arguments.guard(), *guards_of(program.step, state)])
        report = backend.check(program)
        if self.batching.peers:
            self.batching.peers.join(program.exchanged)
        key = key_of(program.graph, backend.settings, program.iterations)
        image = self.cache.get(key) or self.cache.put(key, backend.lower(program, observe))
        variant = Variant(program, self.batching, backend, backend.open(image), state)
        self.compilation_seconds = time.perf_counter() - started
        logger.info("Compiled %s in %.2f s", self.function.name, self.compilation_seconds)
        return Compiled(guards, variant, key, report)

    def explain(self) -> str:
        return "\n".join(self._history) or "Nothing has been compiled."
