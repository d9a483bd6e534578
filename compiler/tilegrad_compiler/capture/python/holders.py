"""Sees each kind of mutable object as a dict, which can be read and written back."""

from __future__ import annotations

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from types import CellType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from tilegrad_compiler.capture.trees import Constant, attributes_of, own_table, slots_of

Contents = dict[Any, Any]
IS_IN_C = 1 << 8  # the flag of a class whose attributes cannot be set
_CONTAINERS = (dict, defaultdict, OrderedDict, list, deque, set, np.ndarray, SimpleNamespace)
_IMMUTABLE = (int, float, complex, str, bytes, range, frozenset, np.generic, MethodType, Constant)


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


ABSENT: Any = _Absent()


class Kind:
    def read(self, owner: Any) -> Contents:
        raise NotImplementedError

    def write(self, owner: Any, contents: Contents) -> None:
        raise NotImplementedError

    def container(self, owner: Any) -> Any:
        """What changes whenever the contents do, down to the very objects. None if nothing does."""
        return owner

    def label(self, path: str, key: Any) -> str:
        is_tensor = hasattr(type(key), "requires_grad")  # as in an optimizer's state
        return f"{path}[{f'a {type(key).__name__}' if is_tensor else repr(key)}]"


class _Items(Kind):
    def read(self, owner: Any) -> Contents:
        return dict(self._base(owner).items(owner))

    def write(self, owner: Any, contents: Contents) -> None:
        """Entry by entry, since another thread may be reading."""
        base, old = self._base(owner), self.read(owner)
        for key in old.keys() - contents.keys():
            base.__delitem__(owner, key)
        for key, value in contents.items():
            if old.get(key, ABSENT) is not value:
                base.__setitem__(owner, key, value)
        for key, value in contents.items() if list(base.keys(owner)) != list(contents) else ():
            base.__delitem__(owner, key)
            base.__setitem__(owner, key, value)

    def _base(self, owner: Any) -> Any:
        return OrderedDict if issubclass(type(owner), OrderedDict) else dict


class _Attributes(Kind):
    def read(self, owner: Any) -> Contents:
        return attributes_of(owner)

    def write(self, owner: Any, contents: Contents) -> None:
        slots, old = slots_of(owner), self.read(owner)
        for name, slot in slots.items():
            if name in contents:
                slot.__set__(owner, contents[name])
            elif name in old:
                slot.__delete__(owner)
        if (table := own_table(owner)) is not None:
            ITEMS.write(table, {k: x for k, x in contents.items() if k not in slots})

    def container(self, owner: Any) -> Any:
        return None if slots_of(owner) else own_table(owner)

    def label(self, path: str, key: Any) -> str:
        return f"{path}.{key}"


class _Globals(_Items):
    def label(self, path: str, key: Any) -> str:
        return str(key)


class _ClassAttributes(_Attributes):
    def read(self, owner: Any) -> Contents:
        return dict(vars(owner))

    def write(self, owner: Any, contents: Contents) -> None:
        for name in vars(owner).keys() - contents.keys():
            type.__delattr__(owner, name)
        for name, value in contents.items():
            if vars(owner).get(name, ABSENT) is not value:
                type.__setattr__(owner, name, value)

    def container(self, owner: Any) -> Any:
        return gc.get_referents(vars(owner))[0]  # the dict behind the proxy


class _Sequence(Kind):
    def read(self, owner: Any) -> Contents:
        return dict(enumerate(owner))

    def write(self, owner: Any, contents: Contents) -> None:
        owner.clear()
        owner.extend(contents.values())


class _Set(Kind):
    def read(self, owner: Any) -> Contents:
        return {0: frozenset(owner)}

    def write(self, owner: Any, contents: Contents) -> None:
        owner.clear()
        owner.update(contents[0])

    def label(self, path: str, key: Any) -> str:
        return path


class _Elements(_Set):
    """Of an array."""

    def read(self, owner: Any) -> Contents:
        return {0: Constant(np.array(owner))}

    def write(self, owner: Any, contents: Contents) -> None:
        np.asarray(owner)[...] = contents[0].value

    def container(self, owner: Any) -> Any:
        return None


class _Cell(_Set):
    def read(self, owner: Any) -> Contents:
        with suppress(ValueError):
            return {0: owner.cell_contents}
        return {}

    def write(self, owner: Any, contents: Contents) -> None:
        if contents:
            owner.cell_contents = contents[0]
        else:
            del owner.cell_contents


class _Variable(_Set):
    def read(self, owner: Any) -> Contents:
        return {0: owner.get(ABSENT)}

    def write(self, owner: Any, contents: Contents) -> None:
        owner.set(contents[0])


ITEMS, GLOBALS, ATTRIBUTES, CLASS = _Items(), _Globals(), _Attributes(), _ClassAttributes()
SEQUENCE, ELEMENTS, CELL = _Sequence(), _Elements(), _Cell()
KINDS: dict[type, Kind] = {
    dict: ITEMS,
    list: SEQUENCE,
    deque: SEQUENCE,
    set: _Set(),
    np.ndarray: ELEMENTS,
    CellType: CELL,
    ContextVar: _Variable(),
}


def has_attributes(value: Any) -> bool:
    return own_table(value) is not None or bool(slots_of(value))


def is_transparent(value: Any) -> bool:
    """Whether its holders show all that there is to it."""
    kind = type(value)
    in_c = [base for base in kind.__mro__ if base.__flags__ & IS_IN_C]
    is_container = in_c[0] in _CONTAINERS
    return not issubclass(kind, Enum) and (
        is_container or (in_c == [object] and kind is not object)
    )


def same(a: Any, b: Any, by_identity: bool = True) -> bool:
    """Whether they are one object, or immutable and not to be told apart."""
    if by_identity and a is b:
        return True
    return type(a) is type(b) and issubclass(type(a), _IMMUTABLE) and Constant(a) == Constant(b)


@dataclass(eq=False)
class Holder:
    """An object that a function may reach."""

    owner: Any
    kind: Kind
    path: str
    location: str
    contents: Contents
    """From before the function could. Once it has run, those that it depends on."""
    is_whole: bool = False
    """Whether all may be read. If not, the following may, with the line that names each."""
    loaded: dict[Any, str] = field(default_factory=dict)
    stored: dict[Any, str] = field(default_factory=dict)
    """These count too, since a call that assigns what is there already shows no change."""
    names: Mapping[str, Mapping[Any, str]] = field(default_factory=dict)
    """Attributes count also while they are absent."""
    assigned: set[Any] = field(default_factory=set)
    """Except those that the call changes without reading them."""
    free: set[Any] = field(default_factory=set)
    """Those whose values another guard looks after."""

    def matters(self) -> bool:
        return bool(self.is_whole or self.loaded or self.stored or self.names)

    def wanted(self, owner: Any) -> Contents:
        """What the trace depends on in an owner."""
        return self.among(self.kind.read(owner))

    def among(self, contents: Contents) -> Contents:
        if self.is_whole:
            return contents
        named = (k for k in contents if k in self.names or k in self.loaded or k in self.stored)
        return {key: contents[key] for key in named if key not in self.assigned}

    def line_of(self, key: Any, of_store: bool = False) -> str:
        lines = [self.loaded.get(key), self.stored.get(key)][:: -1 if of_store else 1]
        return next(filter(None, (*lines, *self.names.get(key, {}).values())), self.location)
