"""Gathers roots into kernels, where a thread reads of the others only what it has computed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tilegrad.backends.cuda.generating.domains import Domain
from tilegrad.backends.cuda.generating.elements import Writer
from tilegrad.backends.cuda.generating.formulas import REDUCTIONS, STORE, data_of
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import Step, Value

_MOST_OPERANDS = 48


@dataclass(eq=False)
class Member:
    step: Step
    reads: dict[Value, bool]
    """What it loads, and whether only at its own place or row."""

    @property
    def result(self) -> Value:
        return self.step.outputs[0]

    @property
    def reduces(self) -> bool:
        return self.step.operator.name in REDUCTIONS


@dataclass(eq=False)
class Group:
    size: Dim
    domain: Domain | None
    """If it reduces."""
    members: list[Member] = field(default_factory=list)
    is_open: bool = True
    """Nothing else has read from it yet, so more may join without making a cycle."""

    @property
    def operands(self) -> list[Value]:
        own = {member.result for member in self.members}
        return [*dict.fromkeys(x for m in self.members for x in m.reads if x not in own)]

    @property
    def stored(self) -> list[Value]:
        """The state that it overwrites."""
        return [data_of(x.step)[0] for x in self.members if x.step.operator is STORE]


class Grouping:
    """Is shown the roots, and what other nodes read, in the graph's order."""

    def __init__(self, inlined: Mapping[Value, Step], shared: set[Value]) -> None:
        self._inlined, self._shared = inlined, shared
        self.group_of: dict[Value, Group] = {}

    def close(self, values: Iterable[Value]) -> None:
        for x in values:
            if group := self.group_of.get(x):
                group.is_open = False

    def add(self, step: Step) -> None:
        y, own = step.outputs[0], _domain_of(step)
        domain, (member, joining) = own, self._tried(step, own)
        for other in () if own or step.operator is STORE else self._open(member.reads):
            if other.domain and y.size in (other.size, other.domain.rows):
                found = self._tried(step, other.domain)
                if other in found[1]:
                    domain, (member, joining) = other.domain, found
                    break
        if len({x for g in joining for x in g.operands}) + len(member.reads) > _MOST_OPERANDS:
            domain, member, joining = own, self._tried(step, own)[0], []
        self.close(x for x in member.reads if self.group_of.get(x) not in joining)
        members = [*(x for group in joining for x in group.members), member]
        size = domain.rows * domain.columns if domain else y.size
        merged = Group(size, domain, members, is_open=y not in self._shared)
        self.group_of |= {x.result: merged for x in members}

    def _open(self, reads: Iterable[Value]) -> list[Group]:
        groups = filter(None, map(self.group_of.get, reads))
        return [group for group in dict.fromkeys(groups) if group.is_open]

    def _tried(self, step: Step, domain: Domain | None) -> tuple[Member, list[Group]]:
        """The step in that domain, and the groups that it could then be one with."""
        writer, (y,) = Writer(self._inlined), step.outputs
        ranged = domain or Domain.flat(y.size)
        place, size = ranged.place(writer), ranged.rows * ranged.columns
        if domain and y.size != size and step.operator.name not in REDUCTIONS:
            own = [(ranged.rows, place := ranged.row())]
        else:
            own = [(size, place), *[(ranged.rows, ranged.row())] * bool(domain)]
        if step.operator.name in REDUCTIONS:
            writer.element(data_of(step)[0], place)
        elif step.operator is STORE:
            for x in data_of(step)[1:]:
                writer.broadcast(x, y, place)
        else:
            writer.computed(step, place)
        reads: dict[Value, bool] = {}
        for x, at in writer.reads:
            reads[x] = reads.get(x, True) and (x.size, at) in own

        def fits(group: Group) -> bool:
            is_alike = group.domain == domain if group.domain else group.size in dict(own)
            return is_alike and all(reads.get(x.result, True) for x in group.members)

        return Member(step, reads), list(filter(fits, self._open(reads)))


def _domain_of(step: Step) -> Domain | None:
    x = step.inputs[0]
    is_reduction = x and step.operator.name in REDUCTIONS
    return Domain.reducing(x.shape, step.attributes["axes"]) if x and is_reduction else None
