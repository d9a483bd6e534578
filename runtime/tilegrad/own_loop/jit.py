"""`tilegrad.jit`, and the function that it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any

from tilegrad.frontends import loaded_frontends
from tilegrad.frontends.interface import Frontend
from tilegrad.locking import Locked
from tilegrad.poptorch.options import Options, frozen, given_options
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath

if TYPE_CHECKING:  # these bring in onnx, which is slow to import
    from tilegrad.backends.timeline import Profile
    from tilegrad.compiled.function import Jitted, Trace
    from tilegrad.interchange.free_sizes import DynamicAxes
    from tilegrad_sim.report.report import Report

_MOST_OWNERS = 16
Call = tuple[tuple[Any, ...], dict[str, Any]]


def jit(function: Callable[..., Any] | None = None, options: Options | None = None) -> Any:
    """Compiles a whole step: forward, `backward`, clipping, the optimizers and all else in it.

    It is a decorator too, also as `@jit(options=options)`.
    """
    return partial(jit, options=options) if function is None else JitFunction(function, options)


class JitFunction(Locked):
    """Each call leaves weights, `.grad` and optimizer state as the plain function would."""

    def __init__(self, function: Callable[..., Any], options: Options | None = None) -> None:
        if not callable(function):
            raise UsageError(f"jit takes a function, and not a {type(function).__name__}.")
        options = given_options(options)
        counts = options.device_iterations, options.Training.gradient_accumulation
        if max(*counts, options.replication_factor) > 1:
            raise UsageError(
                "jit runs its function once in a call. For deviceIterations, gradientAccumulation "
                "or replicas, write the loop in the function, or use trainingModel."
            )
        super().__init__()
        update_wrapper(self, function, updated=())
        self._function, self._options = function, frozen(options, True)
        self._by_owners: dict[Any, tuple[Jitted, dict[Any, Any]]] = {}
        """For each set of arguments that have state, such as models, which the program is for."""
        self._latest: Jitted | None = None
        self._plain_types: set[type] = {bool, int, float, str, type(None)}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy compiles for itself. A decorated function goes by its name."""
        module = inspect.getmodule(self._function)
        name = getattr(self, "__qualname__", "")
        return (
            name if getattr(module, name, None) is self else (jit, (self._function, self._options))
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_recorder.get():
            return self._function(*args, **kwargs)
        with self._lock:
            jitted, args, kwargs = self._open(args, kwargs)
            jitted.function.state.has_claimed = False
            variant, tensors = jitted.prepare(args, kwargs)
            return jitted.run(tensors) if variant.reads else variant.run(tensors)

    def explain(self) -> str:
        """Each program that was compiled, and what had changed to cause it."""
        found = (jitted.explain() for jitted, _ in self._by_owners.values())
        return "\n".join(found) or "Nothing has been compiled."

    def profile(self) -> Profile:
        """Times the latest call's kernels, by layer, by repeating it on copies of the state."""
        with self._lock:
            return self._latest_trace("profile").program.loaded.executable.profile()

    def report(self) -> Report:
        """The simulator's findings for the latest call's program."""
        return self._latest_trace("report").report()

    def exportTrainingGraph(
        self,
        path: StrPath,
        /,
        *inputs: Any,
        dynamic_axes: DynamicAxes | None = None,
        **keywords: Any,
    ) -> None:
        """Writes one call in standard ONNX, and the state beside it as `<stem>.safetensors`."""
        from tilegrad.poptorch.exporting import export_function

        with self._lock:
            if inputs or keywords or not (jitted := self._latest):
                jitted, inputs, keywords = self._open(inputs, keywords)
            export_function(jitted, jitted.function, path, (inputs, keywords), dynamic_axes)

    def _latest_trace(self, purpose: str) -> Trace:
        if not (self._latest and self._latest.traces):
            raise UsageError(f"The function must be compiled before {purpose}. Call it first.")
        return self._latest.traces[0]

    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Jitted, *Call]:
        """What is compiled for the arguments that have state, and the call with None for those."""
        owners: dict[Any, Any] = {}
        if kwargs or not self._plain_types.issuperset(map(type, args)):
            owners = {k: x for k, x in (*enumerate(args), *kwargs.items()) if self._has_state(x)}
            args = tuple(None if i in owners else x for i, x in enumerate(args))
            kwargs = {k: None if k in owners else x for k, x in kwargs.items()}
        key = tuple((k, _identity(x)) for k, x in owners.items()) if owners else ()
        if not (found := self._by_owners.get(key)):
            found = self._by_owners[key] = self._jitted_for(owners, (args, kwargs)), owners
            for oldest in list(self._by_owners)[:-_MOST_OWNERS]:
                del self._by_owners[oldest]
        self._latest = found[0]
        return found[0], args, kwargs

    def _has_state(self, argument: Any) -> bool:
        if type(argument) in self._plain_types:
            return False
        if any(argument is x for _, owners in self._by_owners.values() for x in owners.values()):
            return True
        return any(_holds(argument, _kinds_with_state(x)) for x in loaded_frontends())

    def _jitted_for(self, owners: dict[Any, Any], call: Call) -> Jitted:
        from tilegrad.own_loop.whole import UsersStep

        frontend = _frontend_for(self._function, (owners, call))
        self._plain_types.add(frontend.library.Tensor)
        return UsersStep(self._function, owners, frontend, self._options).jitted()


def _identity(owner: Any) -> object:
    """A list of models may be made anew for each call."""
    if type(owner) in (tuple, list):
        return type(owner), *map(_identity, owner)
    return id(owner)


def _kinds_with_state(frontend: Frontend) -> tuple[type, ...]:
    nn, optim = frontend.library.nn, frontend.library.optim
    return nn.Module, nn.Parameter, optim.Optimizer, optim.lr_scheduler.LRScheduler


def _holds(node: Any, kinds: tuple[type, ...]) -> bool:
    flatten(node, kinds, found := list[Any]())
    return bool(found)


def _frontend_for(function: Any, given: Any) -> Frontend:
    """That of the arguments, or else of what the function names."""
    if len(frontends := loaded_frontends()) == 1:
        return frontends[0]
    named = inspect.getclosurevars(function)[:2] if inspect.isfunction(function) else ()
    for clues in given, (function, getattr(function, "__self__", None), named):
        kinds = {x: (x.library.Tensor, *_kinds_with_state(x)) for x in frontends}
        if len(found := [x for x in frontends if _holds(clues, kinds[x])]) == 1:
            return found[0]
    raise Error("jit cannot tell if the function uses PyTorch or tilegrad.eager. Pass it a tensor.")
