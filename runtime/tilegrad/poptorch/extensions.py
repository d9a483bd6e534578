"""Ways to take part in compiling: hooks around tracing, and parsers for argument types."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from tilegrad_compiler.capture.trees import PARSERS
from tilegrad_compiler.errors import Error, UsageError

Hook = Callable[[], object]


class HookHandle:
    """Keeps a hook registered until `remove`."""

    def __init__(self, hooks: dict[HookHandle, Hook], hook: Hook) -> None:
        if not callable(hook):
            raise Error(f"A compile hook must be callable, and {hook!r} is not.")
        self._hooks, hooks[self] = hooks, hook

    def remove(self) -> None:
        """Unregisters the hook. A second call does nothing."""
        self._hooks.pop(self, None)


PRE_COMPILE_HOOKS: dict[HookHandle, Hook] = {}
POST_COMPILE_HOOKS: dict[HookHandle, Hook] = {}


def registerPreCompileHook(hook: Hook) -> HookHandle:
    """Calls `hook()` just before any model is traced."""
    return HookHandle(PRE_COMPILE_HOOKS, hook)


def registerPostCompileHook(hook: Hook) -> HookHandle:
    """Calls `hook()` just after any model is traced."""
    return HookHandle(POST_COMPILE_HOOKS, hook)


class Substitution(Protocol):
    """Swaps a library's layers for ones that an IPU can run."""

    def replace(self) -> None: ...

    def restore(self) -> None: ...


SUBSTITUTIONS: list[type[Substitution]] = []


@contextmanager
def extended() -> Iterator[None]:
    """Around each trace."""
    for hook in list(PRE_COMPILE_HOOKS.values()):
        hook()
    with ExitStack() as stack:
        for manager in (kind() for kind in SUBSTITUTIONS):
            stack.callback(manager.restore)
            manager.replace()
        yield
    for hook in list(POST_COMPILE_HOOKS.values()):
        hook()


class ICustomArgParser(ABC):
    """Takes the tensors out of a type whose attributes do not show them, and puts others in."""

    @abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[Any]:
        """Gives every tensor, always in the same order."""

    @abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Any]) -> Any:
        """A new object like the original, with these tensors."""


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Uses the parser for arguments and results of this type and its subclasses. None undoes it."""
    if arg_parser is None:
        PARSERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        PARSERS[arg_data_type] = arg_parser
    else:
        raise UsageError("arg_parser must be an instance of a subclass of ICustomArgParser.")
