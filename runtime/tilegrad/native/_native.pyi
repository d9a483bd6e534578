from collections.abc import Callable, Container
from typing import Any

def instruction_sets() -> list[str]:
    """The builds of the kernel library that this processor can run, fastest first."""

def host_callback(function: Callable[[int, int], None]) -> int:
    """The address of a C function that handles signals and then calls this one."""

def take_host_failure() -> BaseException | None:
    """What that raised in this thread, once."""

def traits_key(arguments: tuple[Any, ...], kind: type) -> bytes | None:
    """Equal for tensors with equal traits. None unless all are plain ones of this kind."""

class Buffers:
    """Contiguous arrays, which arguments are copied into."""

    def __init__(self, arrays: list[Any]) -> None: ...
    def fill(self, tensors: list[Any]) -> bool:
        """False unless DLPack shows every tensor as contiguous, and of its array's size."""

def watch(
    containers: list[Any],
    tensors: list[Any] = ...,
    fields: list[str] = ...,
    entries: list[tuple[dict[Any, Any], Container[Any]]] = ...,
) -> Callable[[], bool]:
    """A test of whether these are unchanged, down to the very objects: containers, cells and
    context variables; tensors' addresses, layouts and named fields, up to the first that is False;
    and some keys of dicts, which also gain none.

    It never passes unless DLPack shows all the tensors.
    """
