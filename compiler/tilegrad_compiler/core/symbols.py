"""Sizes that are known only at run time: polynomials of unknowns and of floor divisions.

`==` says whether two sizes are known to be equal, and assumes nothing. Every other question (`<`,
`bool`, `int`, `agree`) that the bounds do not settle is answered as the example would, and the
answer becomes one of the unknowns' `Assumptions`.
"""

from __future__ import annotations

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, reduce
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from tilegrad_compiler.errors import Error

Relation: TypeAlias = Literal["==", "!=", ">="]
"""Of a difference to zero."""


class Scope(Protocol):
    """Where unknowns have their examples, and answers are kept: `Assumptions`."""

    has_equations: bool

    def example_of(self, unknown: Unknown) -> int: ...

    def typical(self, unknown: Unknown) -> int: ...

    def knows(self, difference: Dim, relation: Relation) -> bool | None: ...

    def assume(self, difference: Symbol, relation: Relation, answer: bool) -> bool: ...


class _Atom:
    text: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


class Unknown(_Atom):
    """A size of an argument or, if it `is_data`, an integer that a step computes."""

    def __init__(self, name: str, assumptions: Scope | None = None, low: float = 0) -> None:
        self.text, self.assumptions = name, assumptions
        self.low, self.high = low, math.inf
        self.is_data = False
        self.replacement: Dim | None = None
        """What it has turned out to equal."""


class Quotient(_Atom):
    def __init__(self, numerator: Dim, denominator: Dim) -> None:
        self.numerator, self.denominator = numerator, denominator
        self.text = f"({_factor_text(numerator)}//{_factor_text(denominator)})"


Monomial: TypeAlias = tuple[Unknown | Quotient, ...]
Terms: TypeAlias = dict[Monomial, int]


class Symbol:
    """Never a constant when it is made, but an assumption may make it one. See `settled`."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @staticmethod
    def named(name: str) -> Symbol:
        """A size without an example, about which nothing can be assumed."""
        return Symbol({(Unknown(name),): 1})

    @staticmethod
    def parse(text: str) -> Dim:
        """Reads `repr`. Any other text is a name."""
        try:
            return _parsed(ast.parse(text, mode="eval").body)
        except (SyntaxError, KeyError):
            return Symbol.named(text)

    @cached_property
    def unknowns(self) -> tuple[Unknown, ...]:
        return tuple(dict.fromkeys(x for m in self.terms for atom in m for x in _inside(atom)))

    @cached_property
    def assumptions(self) -> Scope | None:
        return next((x.assumptions for x in self.unknowns if x.assumptions), None)

    @cached_property
    def text(self) -> str:
        """As it was made, whatever has been assumed since."""
        ordered = sorted(self.terms.items(), key=lambda term: _rank(term[0]), reverse=True)
        return "".join(_term_text(*term) for term in ordered).removeprefix("+")

    def __repr__(self) -> str:
        return text_of(settled(self))

    def __hash__(self) -> int:
        return 0  # an assumption may yet make any two equal

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (Symbol, int, np.integer)):
            return NotImplemented
        a, b = settled(self), settled(other if isinstance(other, Symbol) else int(other))
        if _terms(a) == _terms(b):
            return True
        known = self.assumptions
        return bool(known and known.has_equations and known.knows(a - b, "==") is True)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        terms = dict(_terms(settled(self)))
        for monomial, factor in _terms(settled(other)).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _dim(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        terms: Terms = {}
        for first, a in _terms(settled(self)).items():
            for second, b in _terms(settled(other)).items():
                both = (
                    tuple(sorted(first + second, key=_TEXT)) if first and second else first + second
                )
                terms[both] = terms.get(both, 0) + a * b
        return _dim(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1 if isinstance(other, _OPERANDS) else NotImplemented

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __pow__(self, exponent: int) -> Dim:
        is_whole = isinstance(exponent, int) and exponent >= 0
        return math.prod([self] * exponent) if is_whole else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(settled(self), settled(other))

    def __rfloordiv__(self, other: int) -> Dim:
        return _quotient(other, settled(self))

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __ge__(self, other: Dim) -> bool:
        return decide(self - other, ">=") if isinstance(other, _OPERANDS) else NotImplemented

    def __gt__(self, other: Dim) -> bool:
        return self.__ge__(other + 1) if isinstance(other, _OPERANDS) else NotImplemented

    def __le__(self, other: Dim) -> bool:
        return decide(other - self, ">=") if isinstance(other, _OPERANDS) else NotImplemented

    def __lt__(self, other: Dim) -> bool:
        return self.__le__(other - 1) if isinstance(other, _OPERANDS) else NotImplemented

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return decide(self, "!=")

    def __index__(self) -> int:
        decide(self - (number := example(self)), "==")
        return number


Dim: TypeAlias = int | Symbol

_OPERANDS, _TEXT = (Symbol, int, np.integer), operator.attrgetter("text")


def settled(dim: Dim) -> Dim:
    """Without the unknowns that have turned out to equal something else."""
    if not isinstance(dim, Symbol) or all(x.replacement is None for x in dim.unknowns):
        return dim
    result: Dim = substituted(
        dim, lambda x: Symbol({(x,): 1}) if x.replacement is None else settled(x.replacement)
    )
    return result


def substituted(
    dim: Dim,
    value_of: Callable[[Unknown], Any],
    divide: Callable[[Any, Any, Quotient], Any] = lambda a, b, _: a // b if b != 0 else 0,
) -> Any:
    """Computes a size from what stands for its unknowns."""

    def atom_value(atom: Unknown | Quotient) -> Any:
        if isinstance(atom, Unknown):
            return value_of(atom)
        parts = (substituted(x, value_of, divide) for x in (atom.numerator, atom.denominator))
        return divide(*parts, atom)  # type: ignore[call-arg]

    def term_value(monomial: Monomial, factor: int) -> Any:
        factors = [*map(atom_value, monomial), *[factor] * (factor != 1 or not monomial)]
        return reduce(operator.mul, factors)

    if not isinstance(dim, Symbol):
        return dim
    return reduce(operator.add, (term_value(*term) for term in dim.terms.items()))


def evaluated(dim: Dim, sizes: Mapping[str, int]) -> int:
    """With a number for each unknown, by its name."""
    return int(substituted(dim, lambda x: sizes[x.text]))


def example(dim: Dim) -> int:
    """Its value in the call that is being traced."""
    if not isinstance(dim := settled(dim), Symbol):
        return dim
    if dim.assumptions is None:
        raise Error(f"This operator needs a fixed size where it got the symbol {dim}.")
    return int(substituted(dim, dim.assumptions.example_of))


def typical(dim: Dim) -> int:
    """A likely value, for choices that affect speed alone. It assumes and computes nothing."""
    return int(
        substituted(dim, lambda x: x.assumptions.typical(x) if x.assumptions else _TYPICAL_SIZE)
    )


_TYPICAL_SIZE = 64


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and the greatest that it can be, or wider."""
    low = high = 0.0
    for monomial, factor in _terms(settled(dim)).items():
        least, most = reduce(_product_bounds, [(factor, factor), *map(_atom_bounds, monomial)])
        low, high = low + least, high + most
    return low, high


def decide(difference: Dim, relation: Relation) -> bool:
    if (answer := known(difference, relation)) is not None:
        return answer
    number, difference = example(difference), settled(difference)
    assert isinstance(difference, Symbol) and difference.assumptions
    return difference.assumptions.assume(difference, relation, holds(number, relation))


def known(difference: Dim, relation: Relation) -> bool | None:
    """The answer, if it needs no new assumption."""
    if not isinstance(difference := settled(difference), Symbol):
        return holds(difference, relation)
    low, high = bounds(difference)
    if low > 0 or high < 0 or (relation == ">=" and low == 0):
        return holds(low if low >= 0 else high, relation)
    return difference.assumptions.knows(difference, relation) if difference.assumptions else None


def holds(difference: float, relation: Relation) -> bool:
    return bool(difference >= 0 if relation == ">=" else (difference == 0) == (relation == "=="))


def text_of(dim: Dim) -> str:
    return dim.text if isinstance(dim, Symbol) else str(dim)


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Symbol) else {(): int(dim)} if dim else {}


def _dim(terms: Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Symbol(terms) if any(terms) else terms.get((), 0)


def _inside(atom: Unknown | Quotient) -> Iterator[Unknown]:
    if isinstance(atom, Unknown):
        yield atom
    else:
        for part in (atom.numerator, atom.denominator):
            yield from part.unknowns if isinstance(part, Symbol) else ()


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [atom.text for atom in reversed(monomial)]


def _quotient(a: Dim, b: Dim) -> Dim:
    """One form for all that are equal by the rules of whole numbers, so that they cancel."""
    if isinstance(b, Symbol):
        exact = _exact_quotient(a, b)
        return Symbol({(Quotient(a, b),): 1}) if exact is None else exact
    if not isinstance(a, Symbol):
        return a // b
    if b < 0:
        return _quotient(-a, -b)
    whole = _dim({monomial: factor // b for monomial, factor in a.terms.items()})
    rest = {monomial: factor % b for monomial, factor in a.terms.items() if factor % b}
    if not any(rest):
        return whole
    common = math.gcd(b, *(factor for monomial, factor in rest.items() if monomial))
    a, b = _dim({monomial: factor // common for monomial, factor in rest.items()}), int(b) // common
    for monomial, factor in _terms(a).items():
        match monomial, factor:
            case (Quotient(denominator=int(step)) as inner,), 1:
                addend = a - Symbol({monomial: 1})
                return whole + (inner.numerator + addend * step) // (step * b)
    return whole + Symbol({(Quotient(a, b),): 1})


def _exact_quotient(a: Dim, b: Symbol) -> Dim | None:
    """Long division."""
    result: Dim = 0
    divisor = max(b.terms, key=_rank)
    while terms := _terms(a):
        lead = max(terms, key=_rank)
        if Counter(divisor) - Counter(lead) or terms[lead] % b.terms[divisor]:
            return None
        left = tuple((Counter(lead) - Counter(divisor)).elements())
        part = _dim({left: terms[lead] // b.terms[divisor]})
        result, a = result + part, a - part * b
    return result


def _atom_bounds(atom: Unknown | Quotient) -> tuple[float, float]:
    if isinstance(atom, Unknown):
        return atom.low, atom.high
    (low, high), (least, most) = bounds(atom.numerator), bounds(atom.denominator)
    if least < 0:
        return -math.inf, math.inf
    least = max(least, 1)
    ends = min(low / least, low / most if low > -math.inf else low), high / least if high > 0 else 0
    low, high = (math.floor(end) if math.isfinite(end) else end for end in ends)
    return low, high


def _product_bounds(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _term_text(monomial: Monomial, factor: int) -> str:
    number = [str(abs(factor))] * (abs(factor) != 1 or not monomial)
    return "+-"[factor < 0] + "*".join([*number, *map(_TEXT, monomial)])


def _factor_text(dim: Dim) -> str:
    return text if (text := text_of(dim)).isalnum() else f"({text})"


_ARITHMETIC: dict[type, Callable[..., Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}


def _parsed(node: ast.expr) -> Dim:
    match node:
        case ast.Name(name):
            return Symbol.named(name)
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(sign, operand):
            return _ARITHMETIC[type(sign)](_parsed(operand))
        case ast.BinOp(left, sign, right):
            return _ARITHMETIC[type(sign)](_parsed(left), _parsed(right))
    raise SyntaxError
