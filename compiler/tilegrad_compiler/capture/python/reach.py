"""Finds the objects that functions with certain names in their code can get to."""

from __future__ import annotations

import gc
import io
import linecache
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import _lru_cache_wrapper, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any
from weakref import ProxyTypes, ref

from tilegrad_compiler.capture.python import chance
from tilegrad_compiler.capture.python.bytecode import End, Usage, Use
from tilegrad_compiler.capture.python.holders import (
    ABSENT,
    ATTRIBUTES,
    CELL,
    CLASS,
    GLOBALS,
    IS_IN_C,
    ITEMS,
    KINDS,
    Holder,
    Kind,
    has_attributes,
)
from tilegrad_compiler.capture.python.libraries import Scrutiny, scrutiny_of

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), type(ABSENT), range})
_DECLARATIONS = frozenset(
    {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "__builtins__"}
)
_WRAPPERS: tuple[type, ...] = (
    *(MethodType, BuiltinMethodType, MethodWrapperType, MappingProxyType),
    *(partial, property, staticmethod, classmethod, type({}.keys()), type({}.values())),
)


def line_of(code: CodeType, number: int = 0) -> str:
    number = number or code.co_firstlineno
    text = linecache.getline(code.co_filename, number).strip()
    return f"{code.co_filename}:{number}: {text}".rstrip(": ")


class Reach:
    """It goes into containers, and along the attributes whose names it has been told.

    It looks only at contents as they were first seen, so all that it finds is older than the call.
    """

    def __init__(self, tensor_type: type) -> None:
        self._tensor_type = tensor_type
        self.holders: dict[tuple[int, Kind], Holder] = {}
        self.known: dict[int, Any] = {}
        """All that has been found, by identity."""
        self.paths: dict[int, str] = {}
        self.pinned: set[int] = set()
        """What is also reached in a way that no holder shows."""
        self.caches: dict[Any, str] = {}
        """Functions under `functools.cache`, with the line that reaches each."""
        self.generators = {k: (state, "") for k, state in chance.global_states().items()}
        self.iterators: dict[CodeType | None, chance.Cause] = {}
        """By the code that runs if they advance. Those in C have none, and so always count."""
        self.started: dict[CodeType, Usage | None] = {}
        """The code that has run, with its usage if it is watched."""
        self.uses: dict[str, dict[Use, str]] = {}
        """Of each attribute's name, with the first line of each."""
        self.on_found: Callable[[Any, str], None] = lambda value, path: None
        self._having: dict[str, list[Holder]] = defaultdict(list)
        self._functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self._seen: set[tuple[int, Use]] = set()
        self._waiting: deque[tuple[Any, str, str, Use]] = deque()

    def add(self, value: Any, path: str, location: str, use: Use = ()) -> None:
        if type(value) not in _PLAIN:
            self._waiting.append((value, path, location, use))

    def pin(self, value: Any, path: str, location: str) -> None:
        self.pinned.add(id(value))
        self.add(value, path, location)

    def name(self, name: str, use: Use, location: str) -> None:
        if use not in (uses := self.uses.setdefault(name, {})):
            uses[use] = location
            for holder in self._having.get(name, ()):
                self.read(holder, name, use, location)

    def is_loaded(self, name: object) -> bool:
        return any(use != (End.STORE,) for use in self.uses.get(str(name), ()))

    def start(self, code: CodeType, usage: Usage | None) -> None:
        self.started[code] = usage
        for function in self._functions.pop(code, ()):
            self._visit_function(function)

    def holder(self, owner: Any, kind: Kind, path: str, location: str) -> Holder:
        if (id(owner), kind) not in self.holders:
            self.holders[id(owner), kind] = Holder(owner, kind, path, location, kind.read(owner))
        return self.holders[id(owner), kind]

    def read(self, holder: Holder, key: Any, use: Use, location: str) -> None:
        if use == (End.STORE,):
            holder.stored.setdefault(key, location)
        else:
            holder.loaded.setdefault(key, location)
            if type(value := holder.contents.get(key)) not in _PLAIN and key not in _DECLARATIONS:
                self.add(value, holder.kind.label(holder.path, key), location, use)

    def search(self) -> None:
        while self._waiting:
            value, path, location, use = self._waiting.popleft()
            if (id(value), use) not in self._seen:
                self._seen.add((id(value), use))
                if id(value) not in self.known:
                    self.known[id(value)] = value
                    self.on_found(value, path)
                visit = self._visit_namespace if _is_a(value, (type, ModuleType)) else self._visit
                visit(value, self.paths.setdefault(id(value), path), location, use)

    def _visit(self, value: Any, path: str, location: str, use: Use) -> None:
        kind = type(value)
        is_ours_to_watch = kind is not OrderedDict and scrutiny_of(kind.__module__) > Scrutiny.NONE
        if _is_a(value, self._tensor_type):
            is_ours_to_watch = True
        elif _is_a(value, (tuple, frozenset)):
            for i, item in enumerate(value):
                self.add(item, f"{path}[{i}]", location)
        elif base := next((base for base in KINDS if _is_a(value, base)), None):
            self._visit_container(self.holder(value, KINDS[base], path, location), location, use)
        elif kind is FunctionType:
            self._visit_function(value)
        elif _is_a(value, chance.GENERATORS):
            self.generators.setdefault(value, (chance.state_of(value), location))
        elif _is_iterator_in_c(kind):
            code = value.gi_code if kind is GeneratorType else None
            self.iterators.setdefault(code, chance.Cause(f"the iterator {path} is used", location))
        elif kind is _lru_cache_wrapper:
            self.caches[value] = location
        for inner in _wrapped_by(value):
            self.pin(inner, path, location)
        if is_ours_to_watch and has_attributes(value):
            self._visit_table(value, ATTRIBUTES, path, location, use)
        self.add(kind, kind.__name__, location)

    def _visit_namespace(self, value: Any, path: str, location: str, use: Use) -> None:
        if value is os:
            self.pin(os.environ, "os.environ", location)
        elif _is_a(value, ModuleType):
            if scrutiny_of(vars(value).get("__name__")) is Scrutiny.FULL:
                self._visit_table(vars(value), GLOBALS, path, location, use)
        elif not value.__flags__ & IS_IN_C:
            if scrutiny_of(value.__module__) > Scrutiny.NONE:
                holder = self._visit_table(value, CLASS, value.__name__, location, use)
                for name, member in holder.contents.items():
                    if name.startswith("__") and type(member) is FunctionType:  # called unnamed
                        self.add(member, name, location)
            for base in value.__bases__:
                self.add(base, base.__name__, location, use)

    def _visit_table(self, owner: Any, kind: Kind, path: str, location: str, use: Use) -> Holder:
        holder = self.holder(owner, kind, path, location)
        if holder.names is not self.uses:
            holder.names = self.uses
            for name in holder.contents:
                self._having[name].append(holder)
                for known_use, line in self.uses.get(name, {}).items():
                    self.read(holder, name, known_use, line)
        if use == (End.OPEN,):
            holder.is_whole = kind is ATTRIBUTES
            for name in holder.contents:
                if not str(name).startswith("__"):
                    self.read(holder, name, (), location)
        return holder

    def _visit_container(self, holder: Holder, location: str, use: Use) -> None:
        is_stock = type(holder.owner).__module__ in ("builtins", "collections")
        if holder.kind is CELL:
            self.read(holder, 0, use, location)
        elif use and isinstance(use[0], str) and holder.kind is ITEMS and is_stock:
            self.read(holder, use[0], use[1:], location)
        elif use != (End.APPEND,) or type(holder.owner) is not list:
            holder.is_whole, holder.location = True, location
            for key in holder.contents:
                self.read(holder, key, (), location)
                self.pin(key, holder.path, location)

    def _visit_function(self, function: FunctionType) -> None:
        """What it closes over counts once it runs."""
        if (code := function.__code__) not in self.started:
            self._functions[code].append(function)
        elif usage := self.started[code]:
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            for (name, use), line in usage.cells.items():
                is_open = usage.has_open_access and not use
                self.add(cells[name], name, line_of(code, line), (End.OPEN,) if is_open else use)
            for defaults in (function.__defaults__, function.__kwdefaults__):
                self.pin(defaults, f"the defaults of {code.co_name}", line_of(code))


def _is_a(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, it runs no code of the object's."""
    return issubclass(type(value), kinds)


def _is_iterator_in_c(kind: type) -> bool:
    is_in_c = kind.__flags__ & IS_IN_C and not issubclass(kind, (io.IOBase, *ProxyTypes))
    return bool(is_in_c) and hasattr(kind, "__next__")


def _wrapped_by(value: Any) -> Iterator[Any]:
    if _is_a(value, _WRAPPERS):
        yield from gc.get_referents(value)
    elif _is_a(value, ref):
        yield ref.__call__(value)
    elif type(value) is _lru_cache_wrapper:
        yield value.__wrapped__
        yield from cached_by(value)
    elif _is_a(value, ProxyTypes):
        try:
            yield getattr(value.__repr__, "__self__", None)
        except ReferenceError:
            return


def cached_by(function: Any) -> Iterator[Any]:
    """The arguments and results that `functools.cache` holds."""
    for part in gc.get_referents(function):
        if isinstance(part, Mapping) and part is not vars(function):
            yield from (*part, *part.values())
        elif part is not vars(function):
            yield part
