"""Makes inputs of the Python numbers that change in an optimizer whose `step` is traced.

Its code then gets numbers of the graph in their places, and a count goes up in the program.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilegrad.frontends.interface import Tensor
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.capture.python.holders import ATTRIBUTES, ITEMS, Kind, same
from tilegrad_compiler.capture.python.places import Place
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64, NDArray
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions.shaping import unbind

_REALS = (float, np.float64)


def array_of(x: Any) -> NDArray | None:
    """Of an integer, a float or a tuple of floats."""
    if type(x) is int:
        return np.array(x, INT64) if abs(x) < 2**62 else None
    is_real = type(x) in _REALS or (type(x) is tuple and x and all(type(y) in _REALS for y in x))
    return np.array(x, FLOAT64) if is_real else None


def number_of(array: NDArray) -> Any:
    return tuple(array.tolist()) if array.ndim else array.item()


def tables_of(optimizer: Any, names: Mapping[int, str]) -> Iterator[tuple[str, str, Any, Kind]]:
    """Where it keeps numbers and tensors: the sort of table, the start of its names, and itself."""
    yield "attribute", "", optimizer, ATTRIBUTES
    for i, group in enumerate(optimizer.param_groups):
        yield "group", f"{i}.", group, ITEMS
    for weight, table in optimizer.state.items():
        if isinstance(table, dict):
            yield "state", f"{names.get(id(weight)) or weight}.", table, ITEMS


class Fed(NamedTuple):
    place: Place
    array: NDArray
    host: Tensor
    first: Any
    number: Any
    """What the trace has in its place."""


class OwnNumbers:
    """Lasts from trace to trace. The rate is an input, and so is all that was seen to change."""

    def __init__(self, link: OptimizerLink, name: str) -> None:
        self.link, self.name = link, name
        self.moving: set[tuple[str, Any]] = {("group", "lr")}
        self._seen: dict[str, Any] = {}
        self._hosts: dict[tuple[str, Any, Any], tuple[NDArray, Tensor]] = {}

    def note_changes(self, names: Mapping[int, str]) -> bool:
        """Since it last looked. Says whether any number is new among those that move."""
        count = len(self.moving)
        for sort, prefix, owner, kind in tables_of(self.link.optimizer, names):
            for key, x in kind.read(owner).items():
                old = self._seen.get(name := f"{prefix}{key}")
                if array_of(x) is not None:
                    self._seen[name] = x
                if old is not None and old is not x and (type(old) is not type(x) or old != x):
                    self.moving.add((sort, key))
        return len(self.moving) > count

    def put_in(self, recorder: Recorder, names: Mapping[int, str]) -> list[Fed]:
        found, reach = [], recorder.watcher.reach
        for sort, prefix, owner, kind in tables_of(self.link.optimizer, names):
            for key, x in kind.read(owner).items():
                if isinstance(x, recorder.tensor_type):
                    reach.paths[id(x)] = f"{self.name}.{prefix}{key}"
                elif (sort, key) in self.moving and array_of(x) is not None:
                    holder = (place := Place(owner, kind, key)).holder(reach)
                    if not (holder and holder.among({key: x})):  # or `forward` has had it
                        found.append(self.fed(recorder, place, prefix, x))
                        place.write_unseen(found[-1].number, reach)
        return found

    def fed(self, recorder: Recorder, place: Place, prefix: str, first: Any) -> Fed:
        name, array = f"{self.name}.{prefix}{place.key}", np.asarray(array_of(first))
        if (key := (name, array.dtype, array.shape)) not in self._hosts:
            with self.link.frontend.outside_trace():
                self._hosts[key] = array, self.link.frontend.from_numpy(array)
        array, host = self._hosts[key]
        array[...] = first
        x = recorder.state_of(host, name).initial
        if x.ndim:
            return Fed(place, array, host, first, tuple(map(recorder.number, unbind(x))))
        return Fed(
            place, array, host, first, (recorder.number if x.dtype in FLOATS else recorder.count)(x)
        )


def take_out(recorder: Recorder, numbers: list[Fed], has_ended: bool) -> list[Fed]:
    """Puts the plain numbers back, and gives those that the program writes to."""
    reach, written = recorder.watcher.reach, []
    for fed in numbers if has_ended else ():
        now = fed.place.read()
        if now is not fed.number and (new := _value_of(recorder, now, fed.array)):
            recorder.state_of(fed.host).alias.write(new, with_gradient=False)
            fed.place.write_unseen(now, reach)
            written.append(fed)
    holders = {holder for fed in numbers if (holder := fed.place.holder(reach))}
    # A write that the call repeats may be of a whole table, which then needs the step's numbers.
    rewritten = {
        id(x.owner) for x in holders if has_ended and _differs(x.contents, x.kind.read(x.owner))
    }
    for fed in numbers:
        now = fed.place.read()
        fed.place.write_unseen(fed.first, reach)
        if holder := fed.place.holder(reach):
            holder.free.add(fed.place.key)
            if id(holder.owner) in rewritten:
                fed.place.write(now)
    return written


def _differs(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return old.keys() != new.keys() or not all(same(x, new[key]) for key, x in old.items())


def _value_of(recorder: Recorder, x: Any, like: NDArray) -> Value | None:
    if type(x) is tuple:
        parts = [_value_of(recorder, part, np.zeros(())) for part in x]
        is_alike = like.shape == (len(x),) and all(parts)
        return op.Concat(*(y.reshape(1) for y in parts if y), axis=0) if is_alike else None
    if issubclass(type(x), recorder.number_types):
        value = recorder.read(x)
    elif (array := array_of(x)) is not None:
        value = constant(array)
    else:
        return None
    return op.Identity(value) if (value.shape, value.dtype) == (like.shape, like.dtype) else None


def feed(numbers: list[Fed]) -> bool:
    """False if a place no longer has a number of its type."""
    for place, array, _, first, _ in numbers:
        if type(x := place.read()) is not type(first) or type(x) is not float:
            new = array_of(x)
            if new is None or (new.shape, new.dtype) != (array.shape, array.dtype):
                return False
        array[...] = x
    return True


def sync(written: list[Fed]) -> None:
    for fed in written:
        fed.place.write(number_of(fed.array))
