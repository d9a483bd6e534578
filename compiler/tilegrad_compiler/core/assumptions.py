"""What a trace has taken for granted about its unknown sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from operator import and_
from typing import NamedTuple

from tilegrad_compiler.core.symbols import (
    Dim,
    Quotient,
    Relation,
    Symbol,
    Unknown,
    bounds,
    evaluated,
    holds,
    known,
    settled,
    text_of,
)
from tilegrad_compiler.errors import Error

_TYPICAL_COUNT = 64


class Condition(NamedTuple):
    difference: Symbol
    relation: Relation
    location: str
    """The user's line that asked."""

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return holds(evaluated(self.difference, sizes), self.relation)

    def __str__(self) -> str:
        terms = self.difference.terms.items()
        sides = ({m: n * sign for m, n in terms if n * sign > 0} for sign in (1, -1))
        left, right = (Symbol(side).text or "0" for side in sides)
        return f"{left} {self.relation} {right}"


def _too_late(condition: Condition) -> None:
    raise Error(f"An operator needs {condition}, which only the data can tell.", condition.location)


class Assumptions:
    """Conditions on arguments' sizes are for a guard to test. Those on data go to `check`."""

    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        self.unknowns: list[Unknown] = []
        self.locate: Callable[[], str] = str
        self.check: Callable[[Condition], None] = _too_late
        self.largest: Mapping[str, int] = {}
        """By name, sizes of other calls, which say more about speed than a short last batch."""
        self.has_equations = False
        """Whether any is left that no replacement expresses."""
        self._examples: dict[Unknown, int | Callable[[], int]] = {}
        self._facts: dict[tuple[str, Relation], Dim] = {}

    def size(self, example: int, name: str) -> Symbol:
        """One of an argument's, which is at least 1. A name stands for one size throughout."""
        older = next((x for x in self.unknowns if x.text == name), None)
        return Symbol({(older,): 1}) if older else self._add(Unknown(name, self, low=1), example)

    def data(self, example: Callable[[], int], low: float) -> Symbol:
        """`example` is called only if a question needs it."""
        unknown = Unknown(f"n{len(self.unknowns)}", self, low)
        unknown.is_data = True
        return self._add(unknown, example)

    def _add(self, unknown: Unknown, example: int | Callable[[], int]) -> Symbol:
        self.unknowns.append(unknown)
        self._examples[unknown] = example
        return Symbol({(unknown,): 1})

    def example_of(self, unknown: Unknown) -> int:
        if callable(found := self._examples[unknown]):
            self._examples[unknown] = found = found()
        return found

    @property
    def examples(self) -> dict[str, int]:
        """Those of the arguments' sizes, by name."""
        return {x.text: self.example_of(x) for x in self.unknowns if not x.is_data}

    def typical(self, unknown: Unknown) -> int:
        """Not the example of data, or two traces of one form could differ in their programs."""
        return (
            _TYPICAL_COUNT
            if unknown.is_data
            else self.largest.get(unknown.text) or self.example_of(unknown)
        )

    def close(self) -> None:
        """Lets go of the trace. Steps can no longer be added, so nothing more is asked of data."""
        self.locate, self.check = str, _too_late
        self._examples = {k: 0 if callable(x) else x for k, x in self._examples.items()}

    def knows(self, difference: Dim, relation: Relation) -> bool | None:
        if not (self._facts and isinstance(difference, Symbol)):
            return None
        if relation != ">=":
            text = text_of(_reduced(difference))
            if (text, "==") in self._facts or (text, "!=") in self._facts:
                return ((text, "==") in self._facts) == (relation == "==")
        for (_, kind), fact in self._facts.items():
            if (
                kind == ">="
                and isinstance(fact, Symbol)
                and {*fact.unknowns} == {*difference.unknowns}
            ):
                if bounds(difference - fact)[0] >= (relation != ">="):
                    return relation != "=="
                if bounds(difference + fact)[1] < 0:
                    return relation == "!="
        return None

    def assume(self, difference: Symbol, relation: Relation, answer: bool) -> bool:
        fact: Dim = difference
        if relation == ">=":
            fact = difference if answer else -difference - 1
        else:
            fact, relation = _reduced(difference), "==" if answer == (relation == "==") else "!="
        if isinstance(fact, Symbol):
            condition = Condition(fact, relation, self.locate())
            is_of_data = any(x.is_data for x in fact.unknowns)
            (self.check if is_of_data else self.conditions.append)(condition)
            self._learn(fact, relation)
        return answer

    def note_unless_empty(self, difference: Dim, relation: Relation) -> None:
        """That sizes are at least 1 goes without saying, unless a 0 would change this answer."""
        if isinstance(difference, Symbol) and not any(x.is_data for x in difference.unknowns):
            answer = holds(evaluated(difference, sizes := self.examples), relation)
            for x in difference.unknowns:
                condition = Condition(Symbol({(x,): 1, (): -1}), ">=", self.locate())
                is_needed = holds(evaluated(difference, sizes | {x.text: 0}), relation) != answer
                if is_needed and known(difference, relation) is not None and x.low == 1:
                    self.conditions += [condition] * (
                        str(condition) not in map(str, self.conditions)
                    )

    def _learn(self, fact: Dim, relation: Relation) -> None:
        if not isinstance(fact, Symbol):
            return None
        self._facts[fact.text, relation] = fact
        if relation != "==":
            _narrow(fact, relation)
        if relation == ">=" and known(-fact, ">="):
            return self._learn(_reduced(fact), "==")
        if relation == "==" and self._solve(fact):
            facts = [(settled(x), kind) for (_, kind), x in self._facts.items()]
            facts = [(x if kind == ">=" else _reduced(x), kind) for x, kind in facts]
            self._facts = {(x.text, kind): x for x, kind in facts if isinstance(x, Symbol)}
        self.has_equations = any(kind == "==" for _, kind in self._facts)
        return None

    def _solve(self, zero: Symbol) -> bool:
        """For the newest unknown that stands alone, so that nothing is said in later terms."""
        for unknown in sorted(zero.unknowns, key=self.unknowns.index, reverse=True):
            if abs(sign := zero.terms.get((unknown,), 0)) == 1:
                rest = Symbol({(unknown,): 1}) - zero * sign
                if not (isinstance(rest, Symbol) and (unknown in rest.unknowns or _is_ugly(rest))):
                    unknown.replacement = rest
                    return True
            if unknown.is_data:
                break
        return False


def _is_ugly(size: Symbol) -> bool:
    """Nothing would cancel in sums and products of it."""
    atoms = (atom for monomial in size.terms for atom in monomial)
    return any(isinstance(x, Quotient) and isinstance(x.denominator, Symbol) for x in atoms)


def _reduced(difference: Dim) -> Dim:
    """What is zero exactly if it is, without common factors."""
    if not isinstance(difference, Symbol):
        return difference
    shared = reduce(and_, map(Counter, difference.terms))
    nonzero = tuple(x for x in shared.elements() if bounds(Symbol({(x,): 1}))[0] > 0)
    number = math.gcd(*difference.terms.values()) * (-1 if difference.text[0] == "-" else 1)
    return difference // (Symbol({nonzero: number}) if nonzero else number)


def _narrow(fact: Symbol, relation: Relation) -> None:
    """Moves a bound, if the fact is about one unknown alone."""
    offset, others = fact.terms.get((), 0), [term for term in fact.terms.items() if term[0]]
    match others:
        case [((Unknown() as x,), factor)] if relation == "!=":
            x.low += x.low * factor + offset == 0
        case [((Unknown() as x,), factor)] if factor > 0:
            x.low = max(x.low, -(offset // factor))
        case [((Unknown() as x,), factor)]:
            x.high = min(x.high, offset // -factor)
        case [((Quotient(numerator=Symbol() as whole, denominator=int(step)),), factor)]:
            if (
                relation == ">="
                and factor > 0
                and isinstance(rest := whole + offset // factor * step, Symbol)
            ):
                _narrow(rest, ">=")
