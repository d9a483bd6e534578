"""A compiled function: which of its programs fits a call, and compiling one when none does."""

from __future__ import annotations

import inspect
import time
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

from tilegrad.backends import interface
from tilegrad.backends.interface import Backend
from tilegrad.frontends.interface import Tensor
from tilegrad.jit.arguments import Arguments
from tilegrad.jit.assumptions import guards_of
from tilegrad.jit.disk_cache import DiskCache, key_of
from tilegrad.jit.garbage import collecting_at_the_end
from tilegrad.jit.guards import Change, Guards
from tilegrad.jit.schedules import Scheduled, Schedules
from tilegrad.jit.variant import Loaded, Variant
from tilegrad.logs import logger
from tilegrad.training.state import State
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.tracing import tracing_lock
from tilegrad_compiler.capture.trees import with_tensors
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.host import host_functions
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.assembly import assemble
from tilegrad_compiler.training.batching import Batching, first_piece
from tilegrad_compiler.training.lifting import Outline, Place, lifted, outline_of, places_of
from tilegrad_compiler.training.names import members
from tilegrad_compiler.training.program import Program
from tilegrad_compiler.training.repeating import require_repeatable
from tilegrad_compiler.training.step import TracedStep
from tilegrad_sim.report.report import Report

MOST_PROGRAMS = _MOST_TRACES = 16
_MOST_EXPLAINED, _MOST_CAUSES = 100, 3


class Function(Protocol):
    name: str
    signature: inspect.Signature
    state: State

    def trace(self, call: inspect.BoundArguments, observe: Observer, is_whole: bool) -> TracedStep:
        """`call` is one micro-batch, and `is_whole` says that there is no other."""


class Compiled(NamedTuple):
    loaded: Loaded
    outline: Outline
    """Of the trace that it was compiled from."""
    varying: set[Place]
    """The numbers there that are inputs."""
    fixed: Outline
    """Of the trace with those inputs."""
    key: str | None
    """In the disk cache."""
    report: Report | None


class Trace(NamedTuple):
    guards: Guards
    variant: Variant
    program: Compiled


class Jitted:
    """Guards find the trace for a call. A new trace finds its program by its form."""

    def __init__(
        self,
        function: Function,
        backend: Backend,
        batching: Batching,
        cache: DiskCache | None = None,
    ) -> None:
        self.function, self.backend, self.batching = function, backend, batching
        self.cache, self._frontend = cache or DiskCache(), function.state.frontend
        self.arguments = Arguments(function.signature, self._frontend.library.Tensor)
        self.traces: list[Trace] = []
        """The one used last comes first."""
        self.compilation_seconds = 0.0
        self._schedules = Schedules(self.arguments, self._frontend)
        self._compilations = self._retraces = 0
        self._history: deque[str] = deque(maxlen=_MOST_EXPLAINED)
        self._latest_retrace = ""

    @property
    def programs(self) -> list[Compiled]:
        return list({id(trace.program): trace.program for trace in self.traces}.values())

    def lower(
        self,
        call: inspect.BoundArguments,
        observe: Observer = lambda *_: None,
        repeats: bool = False,
    ) -> Program:
        """A program that stands alone. If it `repeats`, it must be right for later calls too."""
        apart = with_tensors(
            call,
            self._frontend.library.Tensor,
            lambda x, _: x.detach().requires_grad_(x.requires_grad),
        )
        return self._assemble(self._trace(apart, observe, False, repeats), observe)

    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Variant, list[Tensor]]:
        """What runs a call, and the call's tensors."""
        tensors, traces = self.arguments.take(args, kwargs), self.traces
        if not traces or traces[0].guards.broken():
            with tracing_lock:  # another thread's trace may have written to the model for a while
                found = next((i for i, x in enumerate(traces) if not x.guards.broken()), None)
                changes = [] if found is not None else [x.guards.changes() for x in traces]
            if found is not None:
                traces.insert(0, traces.pop(found))
            else:
                with collecting_at_the_end():
                    self.add_trace(tensors, min(changes, key=len, default=[]))
        return traces[0].variant, tensors

    def add_trace(self, tensors: list[Tensor], causes: Sequence[Change]) -> None:
        """For the latest arguments. `causes` are what keeps the nearest trace from serving."""
        state, is_whole, started = self.function.state, self.batching.is_whole, time.perf_counter()
        with self.observing() as observe:
            with tracing_lock:
                step = self._trace(self.arguments.bound(), observe, is_whole, not is_whole)
                again = partial(self._trace, observe=interface.unobserved, is_whole=is_whole)
                scheduled = self._schedules.for_any_value(step, causes, again)
                step, guards = scheduled.step, Guards(guards_of(scheduled, state, self.arguments))
                step.effects.take(self.arguments.parts)
            why = "".join(f"\n  {cause}" for cause in causes[:_MOST_CAUSES])
            known = self._compilations
            fitted, program = self._program_for(scheduled, observe)
            if self._compilations == known:
                self._retraces, self._latest_retrace = self._retraces + 1, why
            else:
                self._note_compilation(why, time.perf_counter() - started)
        variant = Variant(fitted, program.loaded, self.batching, state, tensors)
        self._keep(Trace(guards, variant, program))

    def _program_for(self, scheduled: Scheduled, observe: Observer) -> tuple[TracedStep, Compiled]:
        """Also gives the step with the numbers as inputs that are inputs of that program."""

        def host(x: Array) -> Tensor:
            is_fed = x in scheduled.fed
            return scheduled.fed[x] if is_fed else self._frontend.from_numpy(x.data.copy())

        step = scheduled.step
        outline, varying = outline_of(step), (fed := places_of(step, scheduled.fed))
        for program in (x for x in self.programs if x.outline.form == outline.form):
            fitted = lifted(step, program.varying, host)
            found = outline_of(fitted) if program.varying else outline
            if fed <= program.varying and found == program.fixed:
                return fitted, program
            varying = varying | program.varying | outline.varying(program.outline)
        fitted = lifted(step, varying, host)
        program = self.compile(fitted, outline, varying, observe)
        self._compilations += 1
        return fitted, program

    def observing(self) -> AbstractContextManager[Observer]:
        return nullcontext(interface.unobserved)

    def compile(
        self, step: TracedStep, outline: Outline, varying: set[Place], observe: Observer
    ) -> Compiled:
        backend, fixed = self.backend, outline_of(step) if varying else outline
        report = backend.check(program := self._assemble(step, observe))
        if self.batching.peers:
            self.batching.peers.join(program.exchanged)
        key = key_of(program.graph, backend.settings, program.iterations)
        image = self.cache.get(key) or self.cache.put(key, backend.lower(program, observe))
        slots = {name: slot for name, slot in program.state.items() if name in image.inputs}
        types, functions = dict(backend.result_types), host_functions(step.steps)
        loaded = Loaded(backend.open(image), slots, program.outputs, types, functions)
        return Compiled(loaded, outline, varying, fixed, key, report)

    def explain(self) -> str:
        lines = list(self._history) or ["Nothing has been compiled."]
        if self._retraces:
            lines.append(f"Traces that needed no new program: {self._retraces}. The latest cause:")
        return "\n".join(lines) + self._latest_retrace

    def _trace(
        self, call: inspect.BoundArguments, observe: Observer, is_whole: bool, repeats: bool = False
    ) -> TracedStep:
        library, pieces = self._frontend.library, self.batching.call_pieces
        types = {
            getattr(library, lacking.name): getattr(library, instead.name)
            for lacking, instead in self.backend.argument_types.items()
        }

        def example(x: Tensor, name: str) -> Tensor:
            x = first_piece(x, name, pieces=pieces)
            return x.detach().to(types[x.dtype]) if x.dtype in types else x

        trace = partial(
            self.function.trace, with_tensors(call, library.Tensor, example), observe, is_whole
        )
        step = trace()
        if repeats:
            require_repeatable(step, trace, self._frontend.from_numpy)
        if self.batching.replicas > 1 or self.batching.peers:
            for name in step.carried.keys() - members(self.function.state.model).keys():
                raise Error(
                    f"`forward` carries {name} from one micro-batch to the next, and replicas "
                    "would each need their own. Make it a buffer (register_buffer)."
                )
        return step

    def _assemble(self, step: TracedStep, observe: Observer) -> Program:
        observe("update", (program := assemble(step, self.batching)).graph)
        return program

    def _keep(self, newest: Trace) -> None:
        """A program lasts as long as a trace of it, so the latest of each stays whatever comes."""
        latest = {id(x.program): x for x in reversed([newest, *self.traces])}
        others = [
            x for x in self.traces if not (x.variant.effects.cause and x.variant.effects.is_spent)
        ]
        kept = {id(x) for x in (*latest.values(), *others[:_MOST_TRACES])}
        self.traces[:] = [x for x in (newest, *self.traces) if id(x) in kept]
        dropped = set(map(id, self.programs[MOST_PROGRAMS:]))
        self.traces[:] = [trace for trace in self.traces if id(trace.program) not in dropped]

    def _note_compilation(self, why: str, seconds: float) -> None:
        self.compilation_seconds = seconds
        logger.info("Compiled %s in %.2f s", self.function.name, seconds)
        self._history.append(f"Program {self._compilations}, at {current_origin({})}{why}")
        if self._compilations == MOST_PROGRAMS + 1:
            warnings.warn(
                f"{self.function.name} has been compiled {self._compilations} times. Pad inputs to "
                f"a few shapes. The latest cause:{why}",
                stacklevel=6,
            )
