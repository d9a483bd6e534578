"""Turns what a call did to Python's objects into guards and writes, and undoes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilegrad_compiler.capture.python import chance, writes
from tilegrad_compiler.capture.python.holders import GLOBALS
from tilegrad_compiler.capture.python.reach import cached_by
from tilegrad_compiler.capture.python.reads import Comparison, Difference, Reads
from tilegrad_compiler.capture.python.writes import Change, Stored, Write
from tilegrad_compiler.capture.recorder import Probe, Recorder, Source, Tensor
from tilegrad_compiler.capture.trees import (
    Tree,
    constants_in,
    flatten,
    with_constants,
)
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error


@dataclass
class Effects:
    """All of a trace that is not steps. It holds no stand-in."""

    reads: Reads
    probes: list[Probe]
    given: dict[str, Any]
    """The arguments' mutable parts that hold no tensor, which `reads` guards here."""
    parts: list[Any]
    """For each mutable part of the arguments: its key in `given`, or what `writes` call it."""
    writes: list[Write]
    flags: list[tuple[Tensor, bool]]
    """The host's tensors whose `requires_grad` the call changes."""
    after_each_call: list[Callable[[], object]]
    cause: chance.Cause | None
    """If there is one, the trace serves one call, and only from these generators' states."""
    generators: dict[Any, object]
    unsettled: list[Difference]
    """How the call changes what it has read."""

    sees_every_look: bool
    is_spent: bool = False

    def take(self, parts: Sequence[Any]) -> None:
        """Those of a new call."""
        for key, part in zip(self.parts, parts, strict=True):
            if isinstance(key, str):
                self.given[key] = part
            else:
                self.reads.current[id(key)] = part


class Outside:
    """The objects around a call that is being recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._reach = recorder, recorder.watcher.reach
        self._leaves = recorder.tensor_type, *recorder.number_types
        self._given: dict[str, Any] = {}
        self._parts: list[Any] = []
        self._copies: dict[int, object] = {}
        self._constants: dict[int, tuple[Tensor, NDArray]] = {}
        self._outputs: dict[tuple[int, bool], str] = {}
        self._changes: list[Change] = []
        self.stored: dict[str, Value] = {}
        """The outputs that writes need."""
        self.carried: dict[str, Value] = {}
        """State that the call puts another tensor in the place of, and that tensor."""

    def add_argument(self, name: str, original: Any, passed: Any) -> None:
        """`passed` has stand-ins in copies of the original's containers."""
        reach, kind = self._reach, self._recorder.tensor_type
        theirs, ours = list[Any](), list[Any]()
        flatten(original, kind, [], theirs), flatten(passed, kind, [], ours)
        for old, part in zip(theirs, ours, strict=True):
            if part is old:
                is_all = part is passed and name not in self._given
                self._parts.append(key := name if is_all else f"{name} (part {len(self._parts)})")
                holder = reach.holder(self._given, GLOBALS, "", "")
                holder.contents[key] = self._given[key] = part
                reach.read(holder, key, (), "")
            else:
                self._parts.append(self._copies.setdefault(id(part), object()))
                reach.add(part, name, "")
        reach.search()

    def is_old(self, value: Any) -> bool:
        return id(value) in self._reach.known and not self._recorder.is_stand_in(value)

    def template(self, value: Any, tensors: list[Tensor], keeps_objects: bool) -> Tree:
        """For a result, whose tensors are always outputs."""
        kind = self._recorder.tensor_type

        def is_kept(x: Any) -> bool:
            return keeps_objects and self.is_old(x) and not isinstance(x, (kind, tuple))

        return self._without_copies(flatten(value, self._leaves, tensors, is_leaf=is_kept))

    def finish(self) -> Effects:
        """Must come while the stand-ins still work, and before `undo`."""
        recorder, reach, changes = self._recorder, self._reach, self._changes
        before = {holder: holder.contents for holder in reach.holders.values()}
        guarded = [x for x in before if x.matters() and not self._is_ours(x.owner)]
        try:
            for holder in guarded:
                holder.contents = holder.among(holder.contents)
            reads = Reads(reach, guarded, recorder.tensor_type)
            changed = {change.holder for change in changes}
            after = Comparison(reads, filter(changed.__contains__, guarded), self._alike)
        finally:
            for holder, contents in before.items():
                holder.contents = contents
        taken = {
            id(new): self._carry(recorder.state[id(old)], new)
            for old, new in after.replaced.values()
            if id(old) in recorder.state
        }
        for function, location in reach.caches.items():
            self._make_real([*cached_by(function)], f"The cache of {function.__name__}", location)
        recorder.check_sharing()
        with recorder.paused():
            pairs = ((x.host, x.stand_in.requires_grad) for x in recorder.state.values())
            flags = [(host, flag) for host, flag in pairs if host.requires_grad != flag]
        cause = recorder.watcher.cause
        return Effects(
            reads,
            recorder.probes,
            self._given,
            self._parts,
            [self._write(change, taken) for change in changes],
            flags,
            recorder.after_each_call,
            cause,
            {x: chance.state_of(x) for x in reach.generators} if cause else {},
            after.differences,
            recorder.sees_every_look,
        )

    def undo(self) -> None:
        """Also after a failure."""
        for change in self._changes:
            writes.undo(change)
        for x, data in self._constants.values():
            self._recorder.make_real(x, data)
        for function in self._reach.caches:
            kept = writes.hidden_in([*cached_by(function)], self.is_old)
            if any(map(self._recorder.is_stand_in, kept)):
                function.cache_clear()

    def note_changes(self) -> None:
        """Must come before the recorder takes back its own patches."""
        self._changes = list(writes.changes_in(self._reach))

    def _is_ours(self, value: Any) -> bool:
        return id(value) in self._copies or self._recorder.is_stand_in(value)

    def _alike(self, old: Tensor, new: Tensor) -> bool:
        if self._recorder.sees_every_look and id(old) not in self._recorder.state:
            return True
        with self._recorder.paused():
            is_weight = old.requires_grad and old.is_leaf
            return (
                repr(self._recorder.type_of(old)) == repr(self._recorder.type_of(new))
                and not is_weight
            )

    def _carry(self, source: Source, new: Tensor) -> str:
        self._recorder.note_sharing(source.alias, new)
        self.carried[source.name] = self._recorder.read(new)
        return source.name

    def _write(self, change: Change, taken: dict[int, str]) -> Write:
        holder, tensors = change.holder, list[Tensor]()

        def is_kept(x: Any) -> bool:
            return self.is_old(x) and id(x) not in taken and not isinstance(x, tuple)

        tree = flatten(change.contents, self._leaves, tensors, is_leaf=is_kept)
        contents, what = self._without_copies(tree), f"A closure, a set or a key in {holder.path}"
        self._make_real(constants_in(contents), what, change.location)
        stored = [self._stored(x, change.manner == "append", taken.get(id(x), "")) for x in tensors]
        owner = self._copies.get(id(holder.owner), holder.owner)
        return Write(owner, holder.kind, change.manner, contents, stored, owner is not holder.owner)

    def _stored(self, x: Tensor, is_appended: bool, carried: str) -> Stored:
        recorder = self._recorder
        name = self._outputs.setdefault((id(x), is_appended), f"<stored {len(self._outputs)}>")
        self.stored[name] = recorder.read(x)
        if isinstance(x, recorder.number_types):
            return Stored(name, is_number=True)
        root = recorder.alias_of(x).root
        sources = [*enumerate(recorder.arguments), *((s.host, s) for s in recorder.state.values())]
        for base, source in sources:
            if x is source.stand_in or x is source.host:
                return Stored(name, carried, base)
            if source.alias is root and (view := recorder.view_in(x, source.stand_in)):
                return Stored(name, carried, base, view)
        return Stored(
            name,
            carried,
            is_parameter=recorder.is_parameter(x),
            is_on_host=recorder.is_left_on_host(x),
        )

    def _make_real(self, roots: list[Any], what: str, location: str) -> None:
        """A stand-in that no write can reach has to become a real tensor where it is."""
        recorder = self._recorder
        for x in filter(recorder.is_stand_in, writes.hidden_in(roots, self.is_old)):
            is_number = isinstance(x, recorder.number_types)
            if is_number or (data := recorder.builder.known(recorder.read(x))) is None:
                raise Error(
                    f"{what} keeps a tensor that depends on the step, where the real one cannot be "
                    "put. Keep it in an attribute, a list or a dict.",
                    location,
                )
            self._constants[id(x)] = x, data

    def _without_copies(self, tree: Tree) -> Tree:
        return with_constants(tree, lambda x: self._copies.get(id(x), x))
