"""Notes which plain attributes of its modules a trace depends on, and undoes what it sets."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tilegrad_compiler.capture.trees import Constant

MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_PLAIN = (bool, int, float, str)
_MOST_ENTRIES = 1000


class Read(NamedTuple):
    """An entry of a dict, or a whole list. With a `module`, the dict is that of its attributes."""

    table: Any
    key: Any
    value: Any
    module: Any = None

    def holds(self) -> bool:
        now = tuple(self.table) if isinstance(self.table, list) else self.table.get(self.key)
        return _same(now, self.value)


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
def noting_reads(module_type: type, modules: Iterable[Any]) -> Iterator[list[Read]]:
    """Lists the attributes, such as `training`, that are read before they are assigned.

    One that the module itself lacks counts as None. What is read inside a dict, list or
    configuration object is listed at the end, unless `forward` has changed it.
    """
    internal = vars(module_type()).keys() - {"training"}
    initial = {id(m): dict(vars(m)) for m in modules}
    reads: list[Read] = []
    inner: list[Read] = []
    seen: set[tuple[Any, ...]] = set()

    def get_attribute(module: Any, name: str) -> Any:
        if id(module) in initial and name not in internal and not name.startswith("__"):
            table, value = vars(module), initial[id(module)].get(name)
            is_member = any(name in table.get(kind, ()) for kind in MEMBER_TABLES)
            if not is_member and table.get(name) is value:
                if (id(module), name) not in seen:
                    reads.append(Read(table, name, value, module))
                if (use := (id(module), name, code := sys._getframe(1).f_code)) not in seen:
                    inner.extend(_reads_inside(value, {*code.co_names, *code.co_consts}))
                seen.update((use, use[:2]))
        return object.__getattribute__(module, name)

    module_type.__getattribute__ = get_attribute  # type: ignore[method-assign, assignment]
    try:
        yield reads
    finally:
        del module_type.__getattribute__
    reads += filter(Read.holds, inner)


def _reads_inside(holder: Any, names: set[Any], depth: int = 3) -> Iterator[Read]:
    """No hook sees these, so they are the entries that the reading function names, or else all."""
    if isinstance(holder, (list, tuple)):
        children = holder if len(holder) <= _MOST_ENTRIES else ()
        if isinstance(holder, list) and children is holder:
            yield Read(holder, None, tuple(holder))
    else:
        is_dict = isinstance(holder, dict)
        table = holder if is_dict else {} if callable(holder) else getattr(holder, "__dict__", {})
        keys = [name for name in names if isinstance(name, str) and name in table]
        keys = keys or (list(table) if is_dict and len(table) <= _MOST_ENTRIES else [])
        yield from (Read(table, key, table[key]) for key in keys)
        children = [table[key] for key in keys]
    for child in children if depth > 1 else ():
        yield from _reads_inside(child, names, depth - 1)


def _same(new: Any, old: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return all(map(_same, new, old))
    return new is old or (isinstance(old, _PLAIN) and Constant(new) == Constant(old))
