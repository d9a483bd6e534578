"""A compiled function: which of its programs fits a call, and compiling one when none does."""

from __future__ import annotations

import inspect
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from tilegrad.backends import interface
from tilegrad.backends.interface import Backend
from tilegrad.compiled.arguments import Arguments, shapes_in
from tilegrad.compiled.assumptions import guards_of
from tilegrad.compiled.disk_cache import DiskCache
from tilegrad.compiled.garbage import collecting_at_the_end
from tilegrad.compiled.guards import Change, Guards
from tilegrad.compiled.history import MOST_PROGRAMS, History
from tilegrad.compiled.programs import Compiled, Compiler
from tilegrad.compiled.reads import Search, computed_by
from tilegrad.compiled.schedules import Schedules
from tilegrad.compiled.sizes import Varying
from tilegrad.compiled.variant import Variant
from tilegrad.frontends.interface import Tensor
from tilegrad.training.state import State
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.tracing import tracing_lock
from tilegrad_compiler.capture.trees import with_tensors
from tilegrad_compiler.errors import Error
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.batching import Batching, first_piece
from tilegrad_compiler.training.names import members
from tilegrad_compiler.training.program import Program
from tilegrad_compiler.training.repeating import is_settled, require_repeatable
from tilegrad_compiler.training.step import TracedStep
from tilegrad_sim.report.report import Report

_MOST_TRACES = 16


class Function(Protocol):
    name: str
    signature: inspect.Signature
    state: State

    def trace(
        self, call: inspect.BoundArguments, observe: Observer, is_whole: bool, freedom: Freedom
    ) -> TracedStep:
        """`call` is one micro-batch, and `is_whole` says that there is no other."""


class Trace(NamedTuple):
    guards: Guards
    variant: Variant
    program: Compiled

    def report(self) -> Report:
        if self.program.report is None:
            raise Error("Only the simulator counts cycles. Turn it on with useIpuModel(True).")
        return self.program.report


class Jitted:
    """Guards find the trace for a call. A new trace finds its program by its form."""

    def __init__(
        self,
        function: Function,
        backend: Backend,
        batching: Batching,
        cache: DiskCache | None = None,
        varying: Varying | None = None,
    ) -> None:
        self.function, self.backend, self.batching = function, backend, batching
        self.cache, self._frontend = cache or DiskCache(), function.state.frontend
        self.arguments = Arguments(
            function.signature, self._frontend.library.Tensor, batching.call_pieces
        )
        self.traces: list[Trace] = []
        """The one used last comes first."""
        self.history = History(function.name)
        self.compiler = Compiler(backend, batching, self.cache, self._frontend)
        self._schedules, self._varying = (
            Schedules(self.arguments, self._frontend),
            varying or Varying(),
        )
        self._search: Search | None = None
        """For the latest call, if the trace of the one before did not serve it."""

    @property
    def programs(self) -> list[Compiled]:
        return list({id(trace.program): trace.program for trace in self.traces}.values())

    def lower(
        self, call: inspect.BoundArguments, observe: Observer = interface.unobserved
    ) -> Program:
        """For these very sizes."""
        is_free, state = self.backend.takes_symbols, self.function.state
        freedom = Freedom({}, is_free, is_free, random_state=state.claimed_random_state)
        return self.compiler.assemble(self.standing_alone(call, observe, freedom), observe)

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
        self._search = None
        if not traces or traces[0].guards.broken():
            self._choose(tensors)
        return traces[0].variant, tensors

    def run(self, tensors: list[Tensor]) -> Any:
        """The prepared call. A failed check changes nothing, so another trace can go on."""
        while True:
            try:
                return self.traces[0].variant.run(tensors)
            except Error as error:
                self._search = self._search or Search(self.batching)
                self._search.learn(self.traces[0].variant, error)
            self._choose(tensors)

    def _choose(self, tensors: list[Tensor]) -> None:
        """Puts first a trace that may serve."""
        traces, search = self.traces, self._search or Search(self.batching)
        self._search = search
        with tracing_lock:  # another thread's trace may have written to the model for a while
            serving = (
                i
                for i, x in enumerate(traces)
                if search.allows(x.variant) and not x.guards.broken()
            )
            found = next(serving, None)
            changes = [] if found is not None else [x.guards.changes() for x in traces]
        if found is not None:
            traces.insert(0, traces.pop(found))
        else:
            with collecting_at_the_end():
                self.add_trace(tensors, search.causes or min(changes, key=len, default=[]))

    def add_trace(self, tensors: list[Tensor], causes: Sequence[Change]) -> None:
        """For the latest arguments. `causes` are what keeps the nearest trace from serving."""
        add = partial(self._add_trace, tensors, causes)
        if not self.backend.takes_symbols:
            return add(Freedom())
        shapes = shapes_in(
            self.arguments.bound(), self._frontend.library.Tensor, self.batching.call_pieces
        )
        return self._varying.attempt(shapes, add)

    def _add_trace(self, tensors: list[Tensor], causes: Sequence[Change], freedom: Freedom) -> None:
        state, is_whole, started = self.function.state, self.batching.is_whole, time.perf_counter()
        freedom.random_state = state.claimed_random_state
        search = self._search or Search(self.batching)
        if search.traces:
            freedom.compute = partial(computed_by, self._frontend, self.traces[0].program.backend)
        trace = partial(self._trace, is_whole=is_whole)
        is_traced = state.link is not None and state.link.is_traced
        repeats = self.batching.iterations > 1 if is_traced else not is_whole

        def again(call: inspect.BoundArguments, counts: Mapping[str, Tensor]) -> TracedStep:
            return trace(call, interface.unobserved, freedom=replace(freedom, counts=counts))

        with self.observing() as observe:
            with tracing_lock:
                step = trace(self.arguments.bound(), observe, freedom=freedom, repeats=repeats)
                if not (is_whole or repeats or is_settled(step)):  # is the update alone the cause?
                    without = replace(freedom, updates=False)
                    trace(
                        self.arguments.bound(), interface.unobserved, freedom=without, repeats=True
                    )
                scheduled = self._schedules.for_any_value(step, causes, again, freedom.data)
                step, guards = scheduled.step, list(guards_of(scheduled, state, self.arguments))
                step.effects.take(self.arguments.parts)
            fitted, program = self.compiler.program_for(scheduled, known := self.programs, observe)
        if any(program is x for x in known):
            self.history.note_trace(causes)
        else:
            self.history.note_compilation(causes, time.perf_counter() - started)
        on_arguments = self.arguments.guard(scheduled.arguments, step.layouts, program.conditions)
        step.effects.is_spent = step.is_for_one_call
        variant = Variant(fitted, program.loaded, self.batching, state, tensors)
        self._keep(Trace(Guards([on_arguments, *guards]), variant, program))
        search.traces.append(freedom)

    def observing(self) -> AbstractContextManager[Observer]:
        return nullcontext(interface.unobserved)

    def explain(self) -> str:
        obstacle = self._varying.obstacle
        fixing = f"\nSizes or values are fixed, since symbols gave an error: {obstacle}"
        remarks = (f"\n{x}" for y in self.programs[:1] for x in y.loaded.executable.image.remarks)
        return str(self.history) + fixing * bool(obstacle) + "".join(remarks)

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
