"""A compiled function: which of its programs fits a call, and compiling one when none does."""

from __future__ import annotations

import inspect
import time
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from tilegrad.backends import interface
from tilegrad.backends.interface import Backend
from tilegrad.frontends.interface import Tensor
from tilegrad.jit.arguments import Arguments, shapes_in
from tilegrad.jit.assumptions import guards_of
from tilegrad.jit.disk_cache import DiskCache, key_of
from tilegrad.jit.garbage import collecting_at_the_end
from tilegrad.jit.guards import Change, Fact, Guards
from tilegrad.jit.reads import Surprise, computed_by
from tilegrad.jit.schedules import Scheduled, Schedules
from tilegrad.jit.sizes import Varying
from tilegrad.jit.variant import Loaded, Variant
from tilegrad.logs import logger
from tilegrad.training.state import State
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.tracing import tracing_lock
from tilegrad_compiler.capture.trees import with_tensors
from tilegrad_compiler.core.assumptions import Condition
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

    def trace(
        self, call: inspect.BoundArguments, observe: Observer, is_whole: bool, freedom: Freedom
    ) -> TracedStep:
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
    conditions: Sequence[Condition]
    """On the sizes: those of the trace, then any that lowering has added."""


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
        self.arguments = Arguments(
            function.signature, self._frontend.library.Tensor, batching.call_pieces
        )
        self.traces: list[Trace] = []
        """The one used last comes first."""
        self.compilation_seconds = 0.0
        self._schedules = Schedules(self.arguments, self._frontend)
        self._varying, self._take_back = Varying(), Freedom().take_back
        self._fresh = 0
        """How many traces have been made for the latest call."""
        self._compilations = self._retraces = 0
        self._history: deque[str] = deque(maxlen=_MOST_EXPLAINED)
        self._latest_retrace = ""

    @property
    def programs(self) -> list[Compiled]:
        return list({id(trace.program): trace.program for trace in self.traces}.values())

    def lower(
        self, call: inspect.BoundArguments, observe: Observer = interface.unobserved
    ) -> Program:
        """For these very sizes."""
        is_free, state = self.backend.takes_symbols, self.function.state
        freedom = Freedom({}, is_free, is_free, state.claimed_random_state)
        return self._assemble(self.standing_alone(call, observe, freedom), observe)

    def standing_alone(
        self,
        call: inspect.BoundArguments,
        observe: Observer,
        freedom: Freedom,
        repeats: bool = False,
    ) -> TracedStep:
        """A trace that needs no guard. If it `repeats`, it must be right for later calls too."""
        apart = with_tensors(
            call,
            self._frontend.library.Tensor,
            lambda x, _: x.detach().requires_grad_(x.requires_grad),
        )
        return self._trace(apart, observe, False, freedom, repeats)

    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Variant, list[Tensor]]:
        """What is likeliest to serve a call, and the call's tensors."""
        tensors, traces = self.arguments.take(args, kwargs), self.traces
        self._fresh = 0
        if not traces or traces[0].guards.broken():
            self._choose(tensors, [])
        return traces[0].variant, tensors

    def run(self, tensors: list[Tensor]) -> Any:
        """The prepared call. A failed check changes nothing, so another trace can go on."""
        surprises, failed = list[Surprise](), list[Trace]()
        while (trace := self.traces[0]).variant.reads:
            try:
                return trace.variant.run(tensors)
            except Error as error:
                # Other failures too may be due to a wrong answer, unless it was made for this call.
                surprise = Surprise.of(error, trace.variant.reads)
                is_whole, is_final = self.batching.is_whole, self.batching.iterations > 1
                if not surprise and (self._fresh or is_final):
                    raise
                if surprise and not is_whole and (self._fresh or is_final):
                    raise surprise.among_micro_batches() from None
                if surprise and self._fresh and (self._fresh > 1 or not self._take_back()):
                    raise surprise.despite_tracing() from None
                surprises += [surprise] if surprise else []
                failed.append(trace)
            self._choose(tensors, surprises, failed)
        return trace.variant.run(tensors)

    def _choose(
        self, tensors: list[Tensor], surprises: Sequence[Surprise], failed: Sequence[Trace] = ()
    ) -> None:
        """Puts first a trace that may serve."""

        def may_serve(trace: Trace) -> bool:
            is_out = any(trace is x for x in failed) or any(
                x.rules_out(trace.variant.reads) for x in surprises
            )
            return not (is_out or trace.guards.broken())

        traces = self.traces
        with tracing_lock:  # another thread's trace may have written to the model for a while
            found = next((i for i, x in enumerate(traces) if may_serve(x)), None)
            changes = [] if found is not None else [x.guards.changes() for x in traces]
        if found is not None:
            return traces.insert(0, traces.pop(found))
        causes = min(changes, key=len, default=[])
        if surprises:
            causes = [Change(Fact("Read", "", surprises[-1].refuted.location), None, None)]
        with collecting_at_the_end():
            self.add_trace(tensors, causes)
        self._fresh += 1
        return None

    def add_trace(self, tensors: list[Tensor], causes: Sequence[Change]) -> None:
        """For the latest arguments. `causes` are what keeps the nearest trace from serving."""
        add = partial(self._add_trace, tensors, causes)
        if not self.backend.takes_symbols:
            return add(Freedom())
        shapes = shapes_in(self.arguments.bound(), self._frontend.library.Tensor)
        return self._varying.attempt(shapes, add)

    def _add_trace(self, tensors: list[Tensor], causes: Sequence[Change], freedom: Freedom) -> None:
        state, is_whole, started = self.function.state, self.batching.is_whole, time.perf_counter()
        freedom.random_state = state.claimed_random_state
        freedom.compute = partial(computed_by, self.backend) if self._fresh else None
        with self.observing() as observe:
            with tracing_lock:
                step = self._trace(self.arguments.bound(), observe, is_whole, freedom, not is_whole)

                def again(call: inspect.BoundArguments, counts: Mapping[str, Tensor]) -> TracedStep:
                    return self._trace(
                        call, interface.unobserved, is_whole, replace(freedom, counts=counts)
                    )

                scheduled = self._schedules.for_any_value(step, causes, again, freedom.data)
                step, guards = scheduled.step, list(guards_of(scheduled, state, self.arguments))
                step.effects.take(self.arguments.parts)
            why = "".join(f"\n  {cause}" for cause in causes[:_MOST_CAUSES])
            known = self._compilations
            fitted, program = self._program_for(scheduled, observe)
            if self._compilations == known:
                self._retraces, self._latest_retrace = self._retraces + 1, why
            else:
                self._note_compilation(why, time.perf_counter() - started)
        guards.insert(
            0, self.arguments.guard(scheduled.arguments, step.layouts, program.conditions)
        )
        step.effects.is_spent, self._take_back = step.is_for_one_call, freedom.take_back
        variant = Variant(fitted, program.loaded, self.batching, state, tensors)
        self._keep(Trace(Guards(guards), variant, program))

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
            is_met = all(x.holds(step.assumptions.examples) for x in program.conditions)
            if is_met and fed <= program.varying and found == program.fixed:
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
        assumed = list(map(str, conditions := step.assumptions.conditions))
        key = key_of(program.graph, backend.settings, program.iterations, assumed)
        if not (image := self.cache.get(key)):
            image = backend.lower(program, observe)
            key = key if len(conditions) == len(assumed) else None  # it would not say which more
            self.cache.put(key, image)
        slots = {name: slot for name, slot in program.state.items() if name in image.inputs}
        types, functions = dict(backend.result_types), host_functions(step.steps)
        loaded = Loaded(backend.open(image), slots, program.outputs, types, functions)
        return Compiled(loaded, outline, varying, fixed, key, report, conditions)

    def explain(self) -> str:
        lines = list(self._history) or ["Nothing has been compiled."]
        if self._retraces:
            lines.append(f"Traces that needed no new program: {self._retraces}. The latest cause:")
        obstacle = self._varying.obstacle
        fixing = f"\nSizes or values are fixed, since symbols gave an error: {obstacle}"
        return "\n".join(lines) + self._latest_retrace + fixing * bool(obstacle)

    def _trace(
        self,
        call: inspect.BoundArguments,
        observe: Observer,
        is_whole: bool,
        freedom: Freedom,
        repeats: bool = False,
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
            self.function.trace,
            with_tensors(call, library.Tensor, example),
            observe,
            is_whole,
            freedom,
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
                f"{self.function.name} has been compiled {self._compilations} times. "
                f"explain() says why. The latest cause:{why}",
                stacklevel=9,
            )
