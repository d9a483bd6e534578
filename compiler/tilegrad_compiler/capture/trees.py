"""Finds the tensors in nested arguments and results, and puts others in their places."""

from __future__ import annotations

import dataclasses
import reprlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from inspect import BoundArguments
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.random import Generator


def slots_of(owner: Any) -> dict[str, MemberDescriptorType]:
    return _slots(cast("Hashable", type(owner)))


@lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {k: x for table in tables for k, x in table.items() if type(x) is MemberDescriptorType}


def own_table(owner: Any) -> dict[str, Any] | None:
    """Its `__dict__`, without asking its class."""
    with suppress(AttributeError):
        table: dict[str, Any] = object.__getattribute__(owner, "__dict__")
        return table
    return None


def attributes_of(owner: Any) -> dict[str, Any]:
    attributes = dict(own_table(owner) or ())
    for name, slot in slots_of(owner).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(owner)
    return attributes


class Opaque:
    """An object of the recorder's, which holds no tensor."""


class Constant:
    """A leaf that is no tensor. Equal constants compile to the same program.

    Two objects that can change count as equal here. What is read of them is guarded apart.
    """

    def __init__(self, value: Any, can_change: bool = False) -> None:
        self.value = value
        self._identity = None if can_change else _identity_of(value)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Constant)
            and type(self.value) is type(other.value)
            and [self._identity] == [other._identity]
        )

    def __repr__(self) -> str:
        return reprlib.repr(self.value)


def _identity_of(value: Any) -> Any:
    """0.0 is not -0.0, and a NaN is itself."""
    if issubclass(type(value), (np.ndarray, np.generic)):
        return value.dtype, value.shape, value.tobytes()
    return repr(value) if issubclass(type(value), (float, complex)) else value


class Branch(NamedTuple):
    kind: type
    items: list[tuple[Any, Tree]]
    attributes: list[tuple[str, Tree]]
    setting: Any = None
    """A deque's length, or a defaultdict's factory."""


class Parsed:
    """An object that a user's parser takes apart. `contents` is what we can see in it ourselves."""

    def __init__(self, parser: Any, original: Any, count: int, contents: Tree) -> None:
        self.parser, self.original, self.count = parser, original, count
        self._identity = type(original), count, contents if isinstance(contents, Branch) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parsed) and self._identity == other._identity


_SCALARS = frozenset({bool, int, float, np.float64, str, type(None)})
PARSERS: dict[type, Any] = {}

Tree = Branch | Constant | Parsed | None
"""A structure without its tensors. None stands where one was."""


def flatten(
    node: Any,
    tensor_type: type | tuple[type, ...],
    found: list[Any],
    mutable: list[Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Tree:
    """Appends the tensors in `node` to `found`, and all else that can change to `mutable`."""
    return _Flattening(tensor_type, found, [] if mutable is None else mutable, is_leaf)(node, ())


class _Flattening(NamedTuple):
    tensor_type: type | tuple[type, ...]
    found: list[Any]
    mutable: list[Any]
    is_leaf: Callable[[Any], bool] | None

    def __call__(self, node: Any, above: tuple[int, ...]) -> Tree:
        if node.__class__ in _SCALARS or (self.is_leaf and self.is_leaf(node)):
            return Constant(node)
        if isinstance(node, self.tensor_type):
            self.found.append(node)
            return None
        if PARSERS and (kind := next((k for k in type(node).__mro__ if k in PARSERS), None)):
            self.found.extend(tensors := list(PARSERS[kind].yieldTensors(node)))
            contents = self._replace(found=[], mutable=[])._opened(node, above)
            return Parsed(PARSERS[kind], node, len(tensors), contents)
        return self._opened(node, above)

    def _opened(self, node: Any, above: tuple[int, ...]) -> Tree:
        items: Iterable[tuple[Any, Any]] = ()
        if id(node) in above or isinstance(node, (Enum, ModuleType, Opaque)):
            return Constant(node)
        if isinstance(node, dict):
            items = node.items()
        elif isinstance(node, (tuple, list, deque)):
            items = enumerate(node)
        elif callable(node) or (own_table(node) is None and not slots_of(node)):
            can_change = callable(node) or isinstance(node, (set, np.ndarray, Iterator, Generator))
            self.mutable.extend([node] * can_change)
            return Constant(node, isinstance(node, set))
        count, parts, above = len(self.found), len(self.mutable), (*above, id(node))
        children = [(key, self(child, above)) for key, child in items]
        is_bare = type(node) in (tuple, list, dict)
        attributes = (
            [] if is_bare else [(k, self(x, above)) for k, x in attributes_of(node).items()]
        )
        is_record = isinstance(node, (dict, list, tuple, deque)) or dataclasses.is_dataclass(node)
        if len(self.found) == count and not (is_record and _can_be_rebuilt(node)):
            self.mutable[parts:] = [node]
            return Constant(node, can_change=not isinstance(node, tuple))
        self.mutable.extend([node] * (not isinstance(node, tuple)))
        setting: Any = node.maxlen if isinstance(node, deque) else None
        setting = node.default_factory if isinstance(node, defaultdict) else setting
        return Branch(type(node), children, attributes, setting)


def _can_be_rebuilt(record: Any) -> bool:
    return not isinstance(record, tuple) or type(record) is tuple or hasattr(record, "_fields")


def unflatten(tree: Tree, tensors: Iterator[Any], now: Callable[[Any], Any] = lambda x: x) -> Any:
    """`now` gives what stands for a constant."""
    if tree is None:
        return next(tensors)
    if isinstance(tree, Constant):
        return now(tree.value)
    if isinstance(tree, Parsed):
        return tree.parser.reconstruct(tree.original, iter(list(islice(tensors, tree.count))))
    kind: Any = tree.kind
    items = {key: unflatten(child, tensors, now) for key, child in tree.items}
    if issubclass(kind, tuple):
        node = kind._make(items.values()) if hasattr(kind, "_fields") else kind(items.values())
    else:
        node = kind.__new__(kind)  # a constructor may want other arguments, or check them
        if isinstance(node, deque):
            deque.__init__(node, items.values(), tree.setting)
        elif isinstance(node, list):
            list.extend(node, items.values())
        elif isinstance(node, defaultdict):
            node.default_factory = tree.setting
        for key, item in items.items() if isinstance(node, dict) else ():
            node[key] = item
    for name, child in tree.attributes:
        value = unflatten(child, tensors, now)
        if slot := slots_of(node).get(name):
            slot.__set__(node, value)
        else:
            vars(node)[name] = value
    return node


def tensor_names(tree: Tree, prefix: str) -> Iterator[str]:
    """A dotted name for each tensor, in order."""
    if tree is None:
        yield prefix
    elif isinstance(tree, Parsed):
        yield from (f"{prefix}.{i}" for i in range(tree.count))
    elif isinstance(tree, Branch):
        for key, child in (*tree.items, *tree.attributes):
            yield from tensor_names(child, f"{prefix}.{key}")


def constants_in(tree: Tree) -> list[Any]:
    if isinstance(tree, Branch):
        children = (*tree.items, *tree.attributes)
        return [x for key, child in children for x in (key, *constants_in(child))]
    return [tree.value] if isinstance(tree, Constant) else []


def with_constants(tree: Tree, convert: Callable[[Any], Any]) -> Tree:
    if isinstance(tree, Constant):
        return tree if (new := convert(tree.value)) is tree.value else Constant(new)
    if isinstance(tree, Branch):
        items, attributes = (
            [(key, with_constants(child, convert)) for key, child in children]
            for children in (tree.items, tree.attributes)
        )
        return tree._replace(items=items, attributes=attributes)
    return tree


def with_tensors(
    call: BoundArguments, tensor_type: type, convert: Callable[[Any, str], Any]
) -> BoundArguments:
    """A call that has `convert(tensor, name)` in the place of each tensor."""
    new = call.signature.bind_partial()
    for name, argument in call.arguments.items():
        tree = flatten(argument, tensor_type, tensors := list[Any]())
        converted = map(convert, tensors, tensor_names(tree, name))
        new.arguments[name] = unflatten(tree, converted) if tensors else argument
    return new
