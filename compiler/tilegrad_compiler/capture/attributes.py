"""Notes which plain attributes of its modules a trace depends on, and undoes what it sets."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    name: str
    location: str
    module: Any = None

    def now(self) -> Any:
        return tuple(self.table) if isinstance(self.table, list) else self.table.get(self.key)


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
def noting_reads(modules: Mapping[str, Any], here: Callable[[], object]) -> Iterator[list[Read]]:
    """Lists the attributes, such as `training`, that are read before they are assigned.

    One that the module itself lacks counts as None. What is read inside a dict, list or
    configuration object is listed at the end, unless `forward` has changed it.
    """
    module_type = next(k for k in reversed(type(modules[""]).__mro__) if k.__name__ == "Module")
    paths = {id(m): path or type(m).__name__ for path, m in modules.items()}
    internal = vars(module_type()).keys() - {"training"}
    initial = {id(m): dict(vars(m)) for m in modules.values()}
    reads: list[Read] = []
    inner: list[Read] = []
    seen: set[tuple[Any, ...]] = set()

    def get_attribute(module: Any, name: str) -> Any:
        if id(module) in initial and name not in internal and not name.startswith("__"):
            table, value = vars(module), initial[id(module)].get(name)
            is_member = any(name in table.get(kind, ()) for kind in MEMBER_TABLES)
            if not is_member and table.get(name) is value:
                read = Read(table, name, value, f"{paths[id(module)]}.{name}", str(here()), module)
                if (id(module), name) not in seen:
                    reads.append(read)
                if (use := (id(module), name, code := sys._getframe(1).f_code)) not in seen:
                    inner.extend(_reads_inside(read, {*code.co_names, *code.co_consts}))
                seen.update((use, use[:2]))
        return object.__getattribute__(module, name)

    module_type.__getattribute__ = get_attribute  # type: ignore[method-assign, assignment]
    try:
        yield reads
    finally:
        del module_type.__getattribute__
    reads += [read for read in inner if same(read.now(), read.value)]


def _reads_inside(outer: Read, names: set[Any], depth: int = 3) -> Iterator[Read]:
    """No hook sees these, so they are the entries that the reading function names, or else all."""
    holder, name, line = outer.value, outer.name, outer.location
    if isinstance(holder, (list, tuple)):
        items = holder if len(holder) <= _MOST_ENTRIES else ()
        if isinstance(holder, list) and items is holder:
            yield Read(holder, None, tuple(holder), f"{name}[:]", line)
        children = [outer._replace(value=x, name=f"{name}[{i}]") for i, x in enumerate(items)]
    else:
        is_dict = isinstance(holder, dict)
        table = holder if is_dict else {} if callable(holder) else getattr(holder, "__dict__", {})
        keys = [key for key in names if isinstance(key, str) and key in table]
        keys = keys or (list(table) if is_dict and len(table) <= _MOST_ENTRIES else [])
        yield from (children := [Read(table, k, table[k], f"{name}.{k}", line) for k in keys])
    for child in children if depth > 1 else ():
        yield from _reads_inside(child, names, depth - 1)


def same(new: Any, old: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return all(map(same, new, old))
    return new is old or (isinstance(old, _PLAIN) and Constant(new) == Constant(old))
