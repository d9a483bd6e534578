"""What a traced call wrote to the objects around it, in a form that each call can repeat."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from tilegrad_compiler.capture.python.holders import (
    ABSENT,
    GLOBALS,
    ITEMS,
    SEQUENCE,
    Contents,
    Holder,
    Kind,
    same,
)
from tilegrad_compiler.capture.python.libraries import Scrutiny, scrutiny_of
from tilegrad_compiler.capture.python.reach import Reach
from tilegrad_compiler.capture.trees import Tree, unflatten

Manner = Literal["some", "all", "append"]


class Change(NamedTuple):
    holder: Holder
    manner: Manner
    contents: Contents
    """What is new, where ABSENT is for a key that is gone. Or else all that it has now."""

    @property
    def location(self) -> str:
        key = next(iter(self.contents), None) if self.manner == "some" else None
        return self.holder.line_of(key, of_store=True)


def changes_in(reach: Reach) -> Iterator[Change]:
    for holder in reach.holders.values():
        old, new = holder.contents, holder.kind.read(holder.owner)
        if (
            len(old) == len(new)
            and all(map(same, old, new))
            and all(map(same, old.values(), new.values()))
        ):
            continue
        fresh = {
            k: x for k in {**old, **new} if not same(old.get(k, ABSENT), x := new.get(k, ABSENT))
        }
        if holder.kind is GLOBALS:  # imports and other threads write there too
            named = (k for k in fresh if k in holder.stored or k in reach.uses)
            fresh = {k: fresh[k] for k in named if not isinstance(fresh[k], ModuleType)}
        if holder.kind is SEQUENCE and not holder.is_whole and fresh.keys().isdisjoint(old):
            yield Change(holder, "append", fresh)
        elif holder.kind is SEQUENCE or (holder.kind is ITEMS and holder.is_whole):
            holder.is_whole = True
            yield Change(holder, "all", new)
        elif fresh:
            holder.assigned = {
                k for k in fresh if k not in holder.loaded and not reach.is_loaded(k)
            }
            yield Change(holder, "some", fresh)


def undo(change: Change) -> None:
    holder, old = change.holder, change.holder.contents
    if change.manner == "some":
        apply(holder.owner, holder.kind, "some", {k: old.get(k, ABSENT) for k in change.contents})
    else:
        apply(holder.owner, holder.kind, "all", old)


def apply(owner: Any, kind: Kind, manner: Manner, contents: Contents) -> None:
    if manner == "append":
        owner.extend(contents.values())
    elif manner == "all":
        kind.write(owner, contents)
    else:
        kind.write(
            owner, {k: x for k, x in (kind.read(owner) | contents).items() if x is not ABSENT}
        )


class Stored(NamedTuple):
    """Where the real tensor comes from for one that a write stores."""

    output: str = ""
    carried: str = ""
    """The state whose place it takes, if any."""
    base: Any = None
    """The host's tensor that it is, or is a view of; or else the position of such an argument."""
    view: tuple[Any, Any, int] | None = None
    """Shape, strides and offset."""
    is_parameter: bool = False
    is_number: bool = False
    is_on_host: bool = False
    """Where the program runs on a GPU."""


class Write(NamedTuple):
    owner: Any
    kind: Kind
    manner: Manner
    contents: Tree
    tensors: list[Stored]
    is_to_copy: bool
    """Whether the owner is a container of the call's tensors."""
    is_in_update: bool = False
    """Whether it appends once for each update, and not for each micro-batch."""

    def repeat(self, tensors: list[Any], now: Callable[[Any], Any]) -> None:
        apply(now(self.owner), self.kind, self.manner, unflatten(self.contents, iter(tensors), now))


def hidden_in(roots: list[Any], is_old: Callable[[Any], bool]) -> Iterator[Any]:
    """All that is new and reachable in any way, such as through a closure."""
    waiting, seen = list(roots), set[int]()
    while waiting:
        value = waiting.pop()
        if not (id(value) in seen or is_old(value) or isinstance(value, (type, ModuleType))):
            seen.add(id(value))
            yield value
            if type(value) is FunctionType:  # but not its globals
                waiting += (value.__closure__, value.__defaults__, value.__kwdefaults__)
            elif (
                not isinstance(value, FrameType)
                and scrutiny_of(type(value).__module__) > Scrutiny.NONE
            ):
                waiting += gc.get_referents(value)
