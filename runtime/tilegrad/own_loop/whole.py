"""A function that is a whole step, with its options, as something to compile."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tilegrad.compiled.function import Jitted
from tilegrad.frontends.interface import Frontend
from tilegrad.poptorch.lowering import backend_of, is_for_ipu, tracing
from tilegrad.poptorch.options import Options
from tilegrad.training.known_optimizers import Optimizers
from tilegrad.training.retracing import settled
from tilegrad.training.state import State
from tilegrad.training.stepping import Stepping
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.tracing import tracing_lock
from tilegrad_compiler.interrupts import holding_signals
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.step import TracedStep
from tilegrad_compiler.training.whole_step import WholeStep


class UsersStep:
    def __init__(
        self,
        function: Callable[..., Any],
        owners: Mapping[int | str, Any],
        frontend: Frontend,
        options: Options,
    ) -> None:
        """`owners` are arguments that every call has, by position or keyword."""
        self._function, self._options = function, options
        self.name = getattr(function, "__name__", type(function).__name__)
        self.signature = inspect.signature(getattr(function, "forward", function))
        names: dict[Any, str] = dict(enumerate(self.signature.parameters))
        self._roots = {names.get(key, str(key)): x for key, x in owners.items()}
        self._owners = {**owners, **{i: owners[k] for i, k in names.items() if k in owners}}
        seed = getattr(options, "random_seed", None)
        self.state = State(frontend.library.nn.Module(), frontend, seed=seed, follows_host=True)
        self._optimizers = Optimizers(frontend)

    @holding_signals()
    def trace(
        self, call: inspect.BoundArguments, observe: Observer, is_whole: bool, freedom: Freedom
    ) -> TracedStep:
        with tracing_lock:
            return settled(partial(self._trace, call, freedom), self._optimizers, freedom)

    def _trace(
        self, call: inspect.BoundArguments, freedom: Freedom, stepping: Stepping
    ) -> TracedStep:
        frontend, options = self.state.frontend, self._options
        with (
            tracing(frontend, options, is_for_ipu(options)) as context,
            stepping.intercepting(context.recorder),
        ):
            whole = WholeStep(context.recorder, frontend.library, self._call, stepping.following)
            roots = {**self._roots, self.name: self._function}
            return whole.trace(call, freedom, roots, frontend.check_module)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        owners = self._owners
        given = (owners.get(i, x) for i, x in enumerate(args))
        function, owner = self._function, getattr(self._function, "__self__", None)
        if isinstance(owner, self.state.frontend.library.optim.Optimizer):
            function = getattr(owner, self.name, function)  # which is where a step is noticed
        return function(*given, **{key: owners.get(key, x) for key, x in kwargs.items()})

    def jitted(self) -> Jitted:
        backend, cache = backend_of(self._options, self.state.frontend, True, self.name)
        return Jitted(self, backend, Batching(stores=True), cache)
