"""Where an element is in its value, as a number in mixed radix.

Moves then only split and reorder digits. So equal places have equal forms, and elements that are
neighbours in memory are still seen to be so by the compiler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from tilegrad_compiler.core.shapes import Dim, Shape, numel


class Digit(NamedTuple):
    """`variable / divisor % size`, where the variable is less than `extent`."""

    variable: str
    extent: Dim
    divisor: Dim
    size: Dim


Place = tuple[Digit, ...]
"""The most significant digit comes first."""


def whole(variable: str, size: Dim) -> Place:
    return () if size == 1 else (Digit(variable, size, 1, size),)


ITEM = Digit("item", 4, 1, 4)
"""Among the neighbours that a thread takes together, so that it loads and stores them at once."""


def joined(coordinates: Iterable[Place]) -> Place:
    digits: list[Digit] = []
    for low in chain(*coordinates):
        if digits and digits[-1][:3] == (low.variable, low.extent, low.divisor * low.size):
            low = low._replace(size=digits.pop().size * low.size)
        digits.append(low)
    return tuple(digits)


def coordinates(place: Place, shape: Shape, named: Callable[[Place], str]) -> list[Place]:
    """Where digits straddle the axes, the place gets a name and is taken apart anew."""
    if (found := _dealt_out(list(place), shape)) is not None:
        return found
    variable, extent = named(place), numel(shape)
    return [
        () if size == 1 else (Digit(variable, extent, numel(shape[axis + 1 :]), size),)
        for axis, size in enumerate(shape)
    ]


def _dealt_out(digits: list[Digit], shape: Shape) -> list[Place] | None:
    found: list[Place] = []
    for size in reversed(shape):
        own: Place = ()
        while size != 1:
            if not digits:
                return None
            if not divides((low := digits.pop()).size, size):
                if not divides(size, low.size):
                    return None
                digits.append(low._replace(divisor=low.divisor * size, size=low.size // size))
                low = low._replace(size=size)
            own, size = (low, *own), size // low.size
        found.insert(0, own)
    return None if digits else found


def divides(part: Dim, size: Dim) -> bool:
    return size // part * part == size


def text_of(place: Place, size_of: Callable[[Dim], str]) -> str:
    text = ""
    for digit in place:
        term = digit.variable
        if digit.divisor != 1:
            term += f" / {size_of(digit.divisor)}"
        if digit.divisor * digit.size != digit.extent:
            term += f" % {size_of(digit.size)}"
        text = f"({text}) * {size_of(digit.size)} + {term}" if text else term
    return text or "0"
