"""What a program takes for granted. Every call asks whether it still holds, and if not, why."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Fact(NamedTuple):
    what: str
    """Such as `Shape`."""
    name: str
    location: str = ""
    """The user's line that depends on it."""
    is_of_argument: bool = False


Facts = Mapping[Fact, Any]
Test = Callable[[], bool]


class Same:
    """A fact's value that is equal only to the very same object."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._value is self._value


class Change(NamedTuple):
    fact: Fact
    old: Any
    new: Any

    def __str__(self) -> str:
        """In PopTorch's words, which scripts look for."""
        (what, name, location, _), old, new = self
        if what == "Keys" and old is not None and new is not None:
            faults = {"Missing": old - new, "Unexpected": new - old}
            lists = {k: ", ".join(sorted(map(str, keys))) for k, keys in faults.items() if keys}
            listed = " ".join(f"{kind} arguments: {keys}." for kind, keys in lists.items())
            return f"The keys of {name} have changed. {listed}"
        if what == "Number of positional arguments":
            return f"{what} mismatch: expected {old} arguments but got {new}."
        if what == "Read":
            return f"A tensor's value has changed. It is read at {location}"
        if what == "Condition":
            return f"The sizes do not meet {name}. That is assumed at {location}"
        if what == "Chance":
            return f"Each call is traced, because {name} at {location}"
        where = f" It is read at {location}" if location else ""
        return f"{what} mismatch for {name}: expected {old} but got {new}.{where}"


class Guard:
    """`facts` must stay as they are now. `watch` makes a quick test that they are untouched."""

    def __init__(self, facts: Callable[[], Facts], watch: Callable[[], Test]) -> None:
        self._facts, self._watch = facts, watch
        self._expected, self.is_untouched = facts(), watch()

    def changes(self) -> list[Change]:
        if self.is_untouched():
            return []
        if (now := self._facts()) == (old := self._expected):
            self.is_untouched = self._watch()
            return []
        pairs = (Change(fact, old.get(fact), now.get(fact)) for fact in {**old, **now})
        return [change for change in pairs if change.old != change.new]


class Guards:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)

    def broken(self) -> str | None:
        """The first thing that has changed."""
        for guard in self._guards:
            if not guard.is_untouched() and (changes := guard.changes()):
                return str(changes[0])
        return None

    def changes(self) -> list[Change]:
        return [change for guard in self._guards for change in guard.changes()]
