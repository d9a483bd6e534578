"""Ordered trees with dotted names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from tilegrad.xl.errors import check
from tilegrad_compiler.errors import MissingAttributeError, UnknownKeyError

Leaf = TypeVar("Leaf")
Other = TypeVar("Other")


class Tree(Generic[Leaf]):
    """A child is reached as `tree.a.b` or `tree["a.b"]`. A number as a key means its digits."""

    def __init__(self, /, **children: Leaf | Self) -> None:
        self._children: dict[str, Any] = {}
        for key, child in children.items():
            self.insert(key, child)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"

    def __getattr__(self, key: str) -> Any:
        children = vars(self).get("_children", {})  # absent while a copy is being made
        if key not in children:
            raise MissingAttributeError(f"There is no '{key}' among {list(children)}.")
        return children[key]

    def __getitem__(self, key: str | int) -> Any:
        found: Any = self
        for part in str(key).split("."):
            if not isinstance(found, Tree) or part not in found._children:
                raise UnknownKeyError(f"There is no '{key}' among {list(self.to_dict())}.")
            found = found._children[part]
        return found

    def __contains__(self, key: str | int) -> bool:
        try:
            self[key]
        except KeyError:
            return False
        return True

    def insert(self, key: str | int, value: Leaf | Self, overwrite: bool = False) -> None:
        """Adds a leaf or a subtree under a dotted name."""
        first, _, rest = str(key).partition(".")
        if rest and isinstance(self._children.get(first), Tree):
            self._children[first].insert(rest, value, overwrite)
            return
        check(overwrite or first not in self._children, f"The name '{first}' already exists.")
        self._children[first] = self.from_dict({rest: value}) if rest else value

    def pop(self, key: str | int) -> Any:
        """Takes out the leaf or subtree of a dotted name."""
        found, (parent, _, last) = self[key], str(key).rpartition(".")
        del (self[parent] if parent else self)._children[last]
        return found

    def keys(self) -> list[str]:
        """The names of the children."""
        return list(self._children)

    def copy(self) -> Self:
        """Another tree with the same leaves."""
        return self.from_dict(self.to_dict())

    def update(self, values: Self, overwrite: bool = False) -> None:
        """Inserts each leaf of another tree."""
        for key, leaf in values.to_dict().items():
            self.insert(key, leaf, overwrite)

    def to_dict(self) -> dict[str, Leaf]:
        """The leaves by dotted name, in the tree's order."""
        flat: dict[str, Leaf] = {}
        for key, child in self._children.items():
            if isinstance(child, Tree):
                flat.update({f"{key}.{rest}": leaf for rest, leaf in child.to_dict().items()})
            else:
                flat[key] = child
        return flat

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """A tree of leaves that are given by dotted name."""
        return cls.pack(values.keys(), values.values())

    @classmethod
    def pack(cls, keys: Iterable[str], values: Iterable[Leaf]) -> Self:
        """A tree of these dotted names and their leaves."""
        tree = cls()
        for key, value in zip(keys, values, strict=True):
            tree.insert(key, value)
        return tree

    def unpack(self) -> tuple[list[str], list[Leaf]]:
        """The dotted names and their leaves, sorted by name."""
        flat = self.to_dict()
        return sorted(flat), [flat[key] for key in sorted(flat)]

    def to_mapping(self, values: Tree[Other]) -> dict[Leaf, Other]:
        """Maps each leaf to the leaf of the same name in `values`, where that has one."""
        theirs = values.to_dict()
        return {leaf: theirs[key] for key, leaf in self.to_dict().items() if key in theirs}
