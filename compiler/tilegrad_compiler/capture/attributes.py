"""Notes which plain attributes of its modules a trace depends on, and undoes what it sets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

MEMBER_TABLES = ("_parameters", "_buffers", "_modules")


class AttributeRead(NamedTuple):
    module: Any
    name: str
    value: Any


@contextmanager
def restored(modules: Iterable[Any]) -> Iterator[None]:
    """Whatever `forward` assigns would otherwise leave stand-ins in the user's model."""
    tables = [t for m in modules for t in (vars(m), *(getattr(m, name) for name in MEMBER_TABLES))]
    copies = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, original in zip(tables, copies, strict=True):
            table.clear()
            table.update(original)


@contextmanager
def noting_reads(module_type: type, modules: Iterable[Any]) -> Iterator[list[AttributeRead]]:
    """Lists the attributes, such as `training`, that are read before they are assigned.

    One that is looked for and absent counts as None.
    """
    internal = vars(module_type()).keys() - {"training"}
    unread = {id(m): {k: v for k, v in vars(m).items() if k not in internal} for m in modules}
    reads: list[AttributeRead] = []
    absent: dict[tuple[int, str], AttributeRead] = {}

    def get_attribute(module: Any, name: str) -> Any:
        try:
            value = object.__getattribute__(module, name)
        except AttributeError:
            if id(module) in unread and not any(name in vars(module)[t] for t in MEMBER_TABLES):
                absent.setdefault((id(module), name), AttributeRead(module, name, None))
            raise
        if name in (names := unread.get(id(module), {})) and names.pop(name) is value:
            reads.append(AttributeRead(module, name, value))
        return value

    module_type.__getattribute__ = get_attribute  # type: ignore[method-assign, assignment]
    try:
        yield reads
    finally:
        del module_type.__getattribute__
        reads += absent.values()
