"""One entry of a Python object, which a trace may swap for something that it can follow."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilegrad_compiler.capture.python import writes
from tilegrad_compiler.capture.python.holders import ABSENT, ITEMS, Holder, Kind
from tilegrad_compiler.capture.python.reach import Reach


class Place(NamedTuple):
    owner: Any
    kind: Kind
    key: Any

    def read(self) -> Any:
        table = self.owner if self.kind is ITEMS else self.kind.read(self.owner)
        return table.get(self.key, ABSENT)

    def write(self, value: Any) -> None:
        if type(self.owner) is dict and self.kind is ITEMS and value is not ABSENT:
            self.owner[self.key] = value
        else:
            writes.apply(self.owner, self.kind, "some", {self.key: value})

    def holder(self, reach: Reach) -> Holder | None:
        return reach.holders.get((id(self.owner), self.kind))

    def write_unseen(self, value: Any, reach: Reach) -> None:
        """As if it had been so from the start."""
        self.write(value)
        if holder := self.holder(reach):
            holder.contents[self.key] = value
            if value is ABSENT:
                del holder.contents[self.key]
