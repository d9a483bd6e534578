"""Writes a group as a function. It goes along its row once for each round of reductions."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilegrad.backends.cuda.generating.domains import USUAL_BLOCK, Domain
from tilegrad.backends.cuda.generating.elements import Writer
from tilegrad.backends.cuda.generating.formulas import (
    REDUCTIONS,
    STORE,
    TYPES,
    data_of,
    held_as,
    literal,
    rounded,
)
from tilegrad.backends.cuda.generating.groups import Group, Member
from tilegrad.backends.cuda.generating.places import ITEM, Place
from tilegrad_compiler.core.dtypes import FLOATS, INT64
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import Step, Value
from tilegrad_compiler.operators.reductions import limit_of


class Body(NamedTuple):
    """It is called with its block's number, the count of rows, the sizes and the pointers."""

    text: str
    threads: int
    """The fewest that a block must have."""
    lanes: int
    rows: Dim
    sizes: list[str]
    pointers: list[Value]
    extents: list[Dim]


def body_of(
    group: Group,
    inlined: Mapping[Value, Step],
    kept: Collection[Value],
    copies: Mapping[Value, Value],
) -> Body:
    """It writes the members that are `kept`, and reads some state from its `copies`."""
    domain = group.domain or Domain.flat(group.size)
    (writer := _Passes(inlined, copies, group, domain)).write(kept)
    parameters = ["Index block", "Index rows", *(f"Index {n}" for n in writer.symbols.values())]
    for x, name in writer.pointers.items():
        kind = "const " * (x not in writer.written) + TYPES[x.dtype]
        parameters.append(f"{kind}* __restrict__ {name}")
    lines = [f"using Threads = Team<{domain.lanes}, {domain.spacing}>;"]
    lines += ["const auto [row, is_real] = Threads::row(block, rows);", *writer.lines]
    return Body(
        f"({', '.join(parameters)}) {{\n" + "\n".join(lines) + "\n}\n",
        max(USUAL_BLOCK, domain.lanes * domain.spacing),
        domain.lanes,
        domain.rows,
        list(writer.symbols),
        list(writer.pointers),
        [*writer.extents, group.size],
    )


class _Passes(Writer):
    def __init__(
        self,
        inlined: Mapping[Value, Step],
        copies: Mapping[Value, Value],
        group: Group,
        domain: Domain,
    ) -> None:
        super().__init__(inlined, copies)
        self._members, self._domain = group.members, domain
        self._by_row = [
            x for x in group.members if group.domain and (x.reduces or x.result.size != group.size)
        ]
        self.written: set[Value] = set()
        self._among_items, self._before, self._after = 0, list[str](), list[str]()
        """The depth of the loop over items, and the statements that go around it."""

    def write(self, kept: Collection[Value]) -> None:
        rounds: dict[Value, int] = {}
        for x in self._members:
            rounds[x.result] = x.reduces + max((rounds.get(y, 0) for y in x.reads), default=0)
        for number in range(max(rounds.values()) + 1):
            members = [x for x in self._by_row if rounds[x.result] == number]
            self._reduce([x for x in members if x.reduces])
            self._compute([x for x in members if not x.reduces], self._domain.row())
        if results := [x for x in self._by_row if x.result in kept]:
            with self.block("if (is_real && Threads::lane() == 0)"):
                self._store(results, self._domain.row())
        if results := [x for x in self._members if x.result in kept and x not in self._by_row]:
            flags = {y for x in results if x.step.operator is STORE for y in data_of(x.step)[2:]}
            tests = " && ".join(["is_real", *(self.element(flag, ()) for flag in flags)])
            with self.block(f"if ({tests})"), self._along_the_row(results) as place:
                self._store(results, place)

    @contextmanager
    def _along_the_row(self, readers: Sequence[Member]) -> Iterator[Place]:
        """With the members that those need at hand."""
        domain, needed = self._domain, {y for x in readers for y in (x.result, *x.reads)}
        members = [x for x in self._members if x not in self._by_row]
        for x in reversed(members):
            needed.update(x.reads if x.result in needed else ())
        pieces = self.size(domain.columns // domain.width)
        with self.block(
            f"#pragma unroll {min(domain.turns + 1, 8 // domain.width)}\n"
            f"for (Index start = 0; start < {pieces}; start += {domain.lanes})"
        ):
            self.lines.append("const Index piece = start + Threads::lane();")
            self.lines.append(f"if (piece >= {pieces}) break;")
            start = len(self.lines)
            with self.block(f"#pragma unroll\nfor (int item = 0; item < {domain.width}; ++item)"):
                self._among_items, self._before, self._after = self.depth, [], []
                place = domain.place(self)
                self._compute([x for x in members if x.result in needed], place)
                yield place
            self.lines[start:start] = self._before
            self.lines += self._after

    def _four(self, x: Value, place: Place) -> str | None:
        """The neighbours in memory that all items of a piece are, if they are such."""
        is_plain = all(digit.variable in ("row", "piece") for digit in place[:-1])
        if place[-1:] == (ITEM,) and is_plain and self.depth == self._among_items:
            return f"four({self.pointer(x)}, {self.text(place[:-1])})"
        return None

    def load(self, x: Value, place: Place) -> str:
        if not (four := self._four(x, place)):
            return super().load(x, place)
        name = f"from{len(self._before)}"
        self._before.append(f"const auto {name} = {four};")
        return f"item_of({name}, item)"

    def _compute(self, members: Sequence[Member], place: Place) -> None:
        for x in members:
            if x.step.operator is STORE:
                self.hold(x.result, self.element(data_of(x.step)[1], place))
            else:
                self.hold(x.result, self.computed(x.step, place))

    def _reduce(self, members: Sequence[Member]) -> None:
        if not members:
            return
        totals = [self.variable(*_start_of(x.step)) for x in members]
        ways = [f"{REDUCTIONS[x.step.operator.name]}()" for x in members]
        with self._along_the_row(members) as place:
            for x, total, way in zip(members, totals, ways, strict=True):
                term = self.element(data_of(x.step)[0], place)
                self.lines.append(f"{total} = {way}({total}, decltype({total})({term}));")
        for x, total, way in zip(members, totals, ways, strict=True):
            result = rounded(f"Threads::combined({total}, {way})", x.result.dtype)
            self.hold(x.result, self.variable(f"const {held_as(x.result.dtype)}", result))

    def _store(self, members: Sequence[Member], at: Place) -> None:
        for x in members:
            target = data_of(x.step)[0] if x.step.operator is STORE else x.result
            self.written.add(target)
            slot = super().load(target, at)
            if four := self._four(target, at):
                name = f"to{len(self._after)}"
                self._before.append(f"Four<{TYPES[target.dtype]}> {name};")
                self._after.append(f"{four} = {name};")
                slot = f"{name}.at[item]"
            self.lines.append(f"{slot} = {self.element(x.result, at)};")


def _start_of(step: Step) -> tuple[str, str]:
    """The type of a reduction's total, and its first value."""
    name, dtype = step.operator.name, step.outputs[0].dtype
    start = {"ReduceSum": 0, "ReduceProd": 1}.get(name, limit_of(dtype, name == "ReduceMax"))
    wide = dtype if dtype in FLOATS else INT64
    return held_as(wide), literal(start, wide)
