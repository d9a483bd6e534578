"""Finds the tensors in nested arguments and results, and puts others in their places."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Iterator
from inspect import BoundArguments
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np


class Constant:
    """A leaf that is no tensor. Equal constants compile to the same program."""

    def __init__(self, value: Any) -> None:
        self.value = value
        is_array = isinstance(value, np.ndarray)
        self._identity = (value.dtype, value.shape, value.tobytes()) if is_array else value

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Constant)
            and type(self.value) is type(other.value)
            and [self._identity] == [other._identity]
        )

    def __repr__(self) -> str:
        return reprlib.repr(self.value)


class Branch(NamedTuple):
    kind: type
    items: list[tuple[Any, Tree]]
    attributes: list[tuple[str, Tree]]


class Parsed:
    """An object that a user's parser takes apart. `contents` is what we can see in it ourselves."""

    def __init__(self, parser: Any, original: Any, count: int, contents: Tree) -> None:
        self.parser, self.original, self.count = parser, original, count
        self._identity = type(original), count, contents if isinstance(contents, Branch) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parsed) and self._identity == other._identity


PARSERS: dict[type, Any] = {}

Tree = Branch | Constant | Parsed | None
"""A structure without its tensors. None stands where one was."""


def flatten(node: Any, tensor_type: type, found: list[Any], above: tuple[int, ...] = ()) -> Tree:
    """Appends the tensors in `node` to `found`."""
    if isinstance(node, tensor_type):
        found.append(node)
        return None
    if PARSERS and (kind := next((k for k in type(node).__mro__ if k in PARSERS), None)):
        found += (tensors := list(PARSERS[kind].yieldTensors(node)))
        return Parsed(PARSERS[kind], node, len(tensors), _opened(node, tensor_type, [], above))
    return _opened(node, tensor_type, found, above)


def _opened(node: Any, tensor_type: type, found: list[Any], above: tuple[int, ...]) -> Tree:
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(node, dict):
        items = node.items()
    elif isinstance(node, (tuple, list)):
        items = enumerate(node)
    elif not hasattr(node, "__dict__") or callable(node) or id(node) in above:
        return Constant(node)
    count, above = len(found), (*above, id(node))
    children = [(key, flatten(child, tensor_type, found, above)) for key, child in items]
    attributes = [
        (name, flatten(child, tensor_type, found, above))
        for name, child in getattr(node, "__dict__", {}).items()
    ]
    is_record = isinstance(node, (dict, list, SimpleNamespace)) or dataclasses.is_dataclass(node)
    if len(found) == count and not (is_record or type(node) is tuple):
        return Constant(node)
    return Branch(type(node), children, attributes)


def unflatten(tree: Tree, tensors: Iterator[Any]) -> Any:
    if tree is None:
        return next(tensors)
    if isinstance(tree, Constant):
        return tree.value
    if isinstance(tree, Parsed):
        return tree.parser.reconstruct(tree.original, iter(list(islice(tensors, tree.count))))
    kind: Any = tree.kind
    items = {key: unflatten(child, tensors) for key, child in tree.items}
    if issubclass(kind, (tuple, list)):
        node = kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    else:
        node = kind.__new__(kind)  # a constructor may want other arguments, or check them
        for key, item in items.items():
            node[key] = item
    for name, child in tree.attributes:
        vars(node)[name] = unflatten(child, tensors)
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
