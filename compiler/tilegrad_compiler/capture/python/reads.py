"""The Python values that a trace depends on, and whether those of now are as good.

An object may give way to one that the function cannot tell from it, as a recurrent state does in
every step. The trace then goes on with the new one.
"""

from __future__ import annotations

import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tilegrad_compiler.capture.python.holders import ABSENT, Holder, is_transparent, same
from tilegrad_compiler.capture.python.reach import Reach

Alike = Callable[[Any, Any], bool]
"""Whether a trace of one tensor serves for another."""


class Difference(NamedTuple):
    name: str
    location: str
    old: str
    new: str


class Reads:
    def __init__(self, reach: Reach, holders: Iterable[Holder], tensor_type: type) -> None:
        """Each holder's `contents` are what it must go on having."""
        self.holders, self.tensor_type = list(holders), tensor_type
        self.current: dict[int, Any] = {}
        """What stands for an object now, by the identity of that of the trace."""
        self.by_owner: dict[int, list[Holder]] = defaultdict(list)
        self.references = Counter(reach.pinned)
        for holder in self.holders:
            self.by_owner[id(holder.owner)].append(holder)
        waiting = [value for holder in self.holders for value in holder.contents.values()]
        while waiting:
            self.references[id(value := waiting.pop())] += 1
            if issubclass(type(value), tuple) and self.references[id(value)] == 1:
                waiting += value

    def now(self, value: Any) -> Any:
        return self.current.get(id(value), value)


class Comparison:
    """Of some holders with their owners as they are."""

    def __init__(self, reads: Reads, holders: Iterable[Holder], alike: Alike) -> None:
        self._reads, self._alike = reads, alike
        self.replaced: dict[int, tuple[Any, Any]] = {}
        """Objects of the trace, each with the one that has taken its place."""
        self.differences: list[Difference] = []
        self.touched: set[Holder] = set()
        """Those whose owners or contents are not the very objects that they were."""
        self._counts: Counter[int] = Counter()
        self._names: dict[int, tuple[str, str]] = {}
        for holder in holders:  # an owner comes after what holds it
            if id(holder.owner) not in self.replaced:
                self._compare(holder, reads.now(holder.owner))
        taken = Counter(id(new) for _, new in self.replaced.values())
        for key, (_, new) in self.replaced.items():
            is_merged = taken[id(new)] > 1 or (
                id(new) in reads.by_owner
                and id(new) not in self.replaced
                and id(new) not in reads.current
            )
            if self._counts[key] < reads.references[key] or (
                is_merged and not isinstance(new, reads.tensor_type)
            ):
                self.differences.append(Difference(*self._names[key], "one object", "another"))

    def _compare(self, holder: Holder, owner: Any) -> None:
        old, new = holder.contents, holder.wanted(owner)
        if owner is not holder.owner:
            self.touched.add(holder)
        if holder.is_whole and not (len(old) == len(new) and all(map(same, old, new))):
            shown = (
                _shown(list(x.values()) if 0 in old or 0 in new else list(x)) for x in (old, new)
            )
            self.differences.append(Difference(holder.path, holder.location, *shown))
            return
        for key in {**old, **new}:
            was, now = old.get(key, ABSENT), new.get(key, ABSENT)
            if was is not now:
                self.touched.add(holder)
            if self._reads.now(was) is not now and key not in holder.free:
                self._match(was, now, holder.kind.label(holder.path, key), holder.line_of(key))

    def _match(self, old: Any, new: Any, name: str, location: str) -> None:
        reads = self._reads
        if reads.now(old) is new or same(old, new, by_identity=False):
            return
        self._counts[id(old)] += 1
        if id(old) in self.replaced:
            is_as_good = self.replaced[id(old)][1] is new
        elif isinstance(old, reads.tensor_type):
            is_as_good = isinstance(new, reads.tensor_type) and self._alike(old, new)
        elif issubclass(type(old), tuple):
            is_as_good = type(new) is type(old) and len(new) == len(old)
        else:
            is_as_good = (
                type(new) is type(old) and id(old) in reads.by_owner and is_transparent(old)
            )
            if is_as_good and issubclass(type(old), defaultdict):
                is_as_good = new.default_factory is old.default_factory
        if not is_as_good:
            self.differences.append(Difference(name, location, _shown(old), _shown(new)))
        elif id(old) not in self.replaced:
            self.replaced[id(old)], self._names[id(old)] = (old, new), (name, location)
            for holder in reads.by_owner.get(id(old), ()):
                self._compare(holder, new)
            if issubclass(type(old), tuple):
                for i, (was, now) in enumerate(zip(old, new, strict=True)):
                    self._match(was, now, f"{name}[{i}]", location)


class _Repr(reprlib.Repr):
    """Runs no code of the user's, and reads no tensor."""

    def repr_instance(self, x: Any, level: int) -> str:
        is_plain = x is ABSENT or x is None or same(x, x, by_identity=False)
        return (
            super().repr_instance(x, level) if is_plain else f"a {type(x).__name__} at {id(x):#x}"
        )


_shown = _Repr().repr
