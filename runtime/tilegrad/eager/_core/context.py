"""The switches that each thread has for itself."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from tilegrad.eager._core.computing import Mode

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

grad_enabled = ContextVar("grad_enabled", default=True)
anomaly = ContextVar("anomaly", default=(False, True))
"""Whether anomalies are detected, and whether NaN is one."""
tracing: ContextVar[Mode | None] = ContextVar("tracing", default=None)
timer: ContextVar[Callable[[str], Any] | None] = ContextVar("timer", default=None)
"""While a profiler runs, gives a context manager that times the named event."""


class Switch:
    """Gives a variable a value inside a `with` block or a decorated function."""

    def __init__(self, variable: ContextVar[Any], value: Any, at_once: bool = False) -> None:
        self._variable, self._value, self._is_set = variable, value, False
        self._earlier: list[Any] = []
        if at_once:
            self.__enter__()
            self._is_set = True

    def __enter__(self) -> None:
        if not self._is_set:
            self._earlier.append(self._variable.get())
            self._variable.set(self._value)
        self._is_set = False

    def __exit__(self, *_: object) -> None:
        self._variable.set(self._earlier.pop())

    def __call__(self, function: Decorated) -> Decorated:
        if self._is_set:  # a decorator must not act where it is written
            self._is_set = False
            self.__exit__()

        def call(*args: Any, **kwargs: Any) -> Any:
            with Switch(self._variable, self._value):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    with Switch(self._variable, self._value):
                        item = resume(message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(Decorated, functools.wraps(function)(wrapper))


class _BareSwitch(Switch):
    """Decorates without parentheses too."""

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        return super().__new__(cls) if function is None else cls()(function)


class no_grad(_BareSwitch):
    """Results need no gradient, and nothing is kept for a backward pass."""

    def __init__(self) -> None:
        super().__init__(grad_enabled, False)


class enable_grad(_BareSwitch):
    """Undoes an enclosing `no_grad`."""

    def __init__(self) -> None:
        super().__init__(grad_enabled, True)


class inference_mode(Switch):
    """`no_grad`, unless `mode` is False. Its results may be used anywhere afterwards."""

    def __new__(cls, mode: Any = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)

    def __init__(self, mode: bool = True) -> None:
        super().__init__(grad_enabled, not mode)


class set_grad_enabled(Switch):
    """Turns gradients on or off at once. As a context manager, it undoes that at the end."""

    def __init__(self, mode: bool) -> None:
        super().__init__(grad_enabled, bool(mode), at_once=True)


def is_grad_enabled() -> bool:
    """Whether this thread's operators keep what a backward pass needs."""
    return grad_enabled.get()


class detect_anomaly(Switch):
    """A backward step that fails or gives NaN shows the forward call that it belongs to."""

    def __init__(self, check_nan: bool = True) -> None:
        super().__init__(anomaly, (True, check_nan))
        warnings.warn(
            "Anomaly detection slows every operator and should only be enabled for debugging.",
            stacklevel=2,
        )


class set_detect_anomaly(Switch):
    """Turns `detect_anomaly` on or off at once, or for a `with` block."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        super().__init__(anomaly, (bool(mode), check_nan), at_once=True)


def is_anomaly_enabled() -> bool:
    """Whether this thread is inside `detect_anomaly`."""
    return anomaly.get()[0]
