"""Writes the statements that compute one element of a value, from those that are in memory."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, count
from typing import Any

from tilegrad.backends.cuda.generating import places
from tilegrad.backends.cuda.generating.formulas import (
    FORMULAS,
    MOVES,
    formula_of,
    held_as,
    literal,
    rounded,
)
from tilegrad.backends.cuda.generating.places import Place, joined, whole
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.shapes import Dim, Shape, Symbol, numel
from tilegrad_compiler.core.symbols import bounds, settled
from tilegrad_compiler.core.values import Array, Step, Value
from tilegrad_compiler.operators.windows import Windows


class Writer:
    """Values with a step in `inlined` are computed where they are read, and others are loaded."""

    def __init__(self, inlined: Mapping[Value, Step], copies: Mapping[Value, Value] = {}) -> None:
        self._inlined, self._copies, self._numbers = inlined, copies, count()
        self._known: ChainMap[object, str] = ChainMap()
        self.lines: list[str] = []
        self.reads: list[tuple[Value, Place]] = []
        self.pointers: dict[Value, str] = {}
        self.symbols: dict[str, str] = {}
        """By the text of a size, its parameter."""
        self.extents: list[Dim] = []
        """No index goes beyond these."""

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.lines.append(f"{opening} {{")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.lines.append("}")

    @property
    def depth(self) -> int:
        return len(self._known.maps)

    def variable(self, kind: str, expression: str) -> str:
        self.lines.append(f"{kind} {(name := f'v{next(self._numbers)}')} = {expression};")
        return name

    def size(self, dim: Dim) -> str:
        if not isinstance(dim := settled(dim), Symbol):
            return str(dim)
        return self.symbols.setdefault(dim.text, f"n{len(self.symbols)}")

    def text(self, place: Place) -> str:
        return places.text_of(place, self.size)

    def index(self, expression: str) -> str:
        if expression not in self._known:
            self._known[expression] = self.variable("const Index", expression)
        return self._known[expression]

    def coordinates(self, place: Place, shape: Shape) -> list[Place]:
        return places.coordinates(place, shape, lambda place: self.index(self.text(place)))

    def pointer(self, x: Value) -> str:
        return self.pointers.setdefault(x, f"p{len(self.pointers)}")

    def load(self, x: Value, place: Place) -> str:
        return f"{self.pointer(x)}[{self.text(place)}]"

    def hold(self, x: Value, name: str) -> None:
        """In this block, each read of `x` is of the element in that variable."""
        self._known[x] = name

    def element(self, x: Value, place: Place) -> str:
        if x in self._known:
            return self._known[x]
        if isinstance(x, Array) and _is_uniform(x):
            return literal(x.data.flat[0], x.dtype)
        if (x, place) not in self._known:
            self.extents.append(x.size)
            if step := self._inlined.get(x):
                self._known[x, place] = self.computed(step, place)
            else:
                self.reads.append((x, place))
                load = self.load(self._copies.get(x, x), place)
                self._known[x, place] = self.variable(f"const {held_as(x.dtype)}", load)
        return self._known[x, place]

    def computed(self, step: Step, place: Place) -> str:
        (y,), name = step.outputs, step.operator.name
        if name in FORMULAS:
            operands = (self.broadcast(x, y, place) for x in filter(None, step.inputs))
            expression = formula_of(step).format(*operands)
        else:
            expression = _RULES[name](self, y, place, *step.inputs, **step.attributes)
        expression = expression if name in MOVES else rounded(expression, y.dtype)
        return self.variable(f"const {held_as(y.dtype)}", expression)

    def broadcast(self, x: Value, y: Value, place: Place) -> str:
        if x.size == y.size:
            return self.element(x, place)
        own = self.coordinates(place, y.shape)[y.ndim - x.ndim :] if x.size != 1 else []
        return self.element(x, joined(at for at, n in zip(own, x.shape, strict=False) if n != 1))

    def moved(self, x: Value, at: Sequence[Place], changes: Mapping[int, str]) -> str:
        """The element at these coordinates, of which some are others."""
        new = {axis: whole(self.index(text), x.shape[axis]) for axis, text in changes.items()}
        return self.element(x, joined(new.get(axis, own) for axis, own in enumerate(at)))

    def choice(self, y: Value, ways: Sequence[tuple[str, Callable[[], str]]]) -> str:
        """What the first way with a true condition gives."""
        result = self.variable(held_as(y.dtype), "0")
        for i, (condition, way) in enumerate(ways):
            with self.block("else " * bool(i) + f"if ({condition})"):
                self.lines.append(f"{result} = {way()};")
        return result


def _is_uniform(x: Array) -> bool:
    first: bytes = x.data.flat[0].tobytes()
    return bytes(x.data.flat[-1].tobytes()) == first and x.data.tobytes() == first * x.data.size


def _transpose(w: Writer, y: Value, place: Place, x: Value, *, perm: Sequence[int]) -> str:
    at = w.coordinates(place, y.shape)
    return w.element(x, joined(at[perm.index(axis)] for axis in range(x.ndim)))


def _slice(
    w: Writer, y: Value, place: Place, x: Value, *, starts: Shape, axes: Any, steps: Shape, **_: Any
) -> str:
    at, rows = w.coordinates(place, y.shape), zip(axes, starts, steps, strict=True)
    return w.moved(x, at, {i: f"{w.size(a)} + ({w.text(at[i])}) * {w.size(n)}" for i, a, n in rows})


def _pad(w: Writer, y: Value, place: Place, x: Value, value: Value, *, pads: Shape) -> str:
    at = w.coordinates(place, y.shape)
    padded = (axis for axis in range(x.ndim) if x.shape[axis] != y.shape[axis])
    changes = {axis: f"{w.text(at[axis])} - {w.size(pads[axis])}" for axis in padded}
    tests = (f"is_within({w.index(text)}, {w.size(x.shape[i])})" for i, text in changes.items())
    inside = " && ".join(tests) or "true", lambda: w.moved(x, at, changes)
    return w.choice(y, [inside, ("true", lambda: w.element(value, ()))])


def _concat(w: Writer, y: Value, place: Place, *parts: Value, axis: int) -> str:
    def way(x: Value, start: Dim) -> tuple[str, Callable[[], str]]:
        changes = {axis: f"{along} - {w.size(start)}"}
        return f"{along} < {w.size(start + x.shape[axis])}", lambda: w.moved(x, at, changes)

    along = w.index(w.text((at := w.coordinates(place, y.shape))[axis]))
    starts = accumulate((x.shape[axis] for x in parts), initial=0)
    return w.choice(y, list(map(way, parts, starts)))


def _looked_up(w: Writer, x: Value, at: Sequence[Place], axis: int, index: str) -> str:
    """Bad indices have become 0 by now, which is inside any table but an empty one."""
    size = w.size(x.shape[axis])
    changes = {axis: f"{index} < 0 ? {index} + {size} : {index}"}
    if bounds(x.shape[axis])[0] >= 1:
        return w.moved(x, at, changes)
    return w.choice(x, [(f"{size} > 0", lambda: w.moved(x, at, changes))])


def _gather(w: Writer, y: Value, place: Place, x: Value, indices: Value, *, axis: int) -> str:
    at, end = w.coordinates(place, y.shape), axis + indices.ndim
    index = w.element(indices, joined(at[axis:end]))
    return _looked_up(w, x, [*at[:axis], (), *at[end:]], axis, index)


def _elements(w: Writer, y: Value, place: Place, x: Value, indices: Value, *, axis: int) -> str:
    pairs = zip(w.coordinates(place, y.shape), x.shape, y.shape, strict=True)
    at = [own if a == b else whole(w.index(w.text(own)), a) for own, a, b in pairs]
    return _looked_up(w, x, at, axis, w.element(indices, place))


def _shape(w: Writer, y: Value, place: Place, x: Value, *, start: int, end: int) -> str:
    tests = (f"{w.text(place)} == {i} ? {w.size(n)} : " for i, n in enumerate(x.shape[start:end]))
    return "".join(tests) + "0"


def _count(w: Writer, y: Value, place: Place, _: Value, *, axis: int, reverse: bool) -> str:
    return f"{w.text(w.coordinates(place, y.shape)[axis])} + 1"


def _uniform(w: Writer, y: Value, place: Place, _: Value, state: Value, *, stream: int) -> str:
    seed, step = (w.element(state, whole(str(i), 2)) for i in range(2))
    return f"uniform({seed}, {step}, {stream}u, {w.text(place)})"


def _dropout(
    w: Writer, y: Value, place: Place, x: Value, state: Value, *, rate: float, stream: int
) -> str:
    is_kept = f"{_uniform(w, y, place, x, state, stream=stream)} >= {literal(rate, FLOAT32)}"
    return f"{w.element(x, place)} * ({is_kept} ? 1 / {literal(1 - rate, y.dtype)} : 0)"


@contextmanager
def _each_tap(w: Writer, windows: Windows) -> Iterator[list[str]]:
    """Gives how far the tap is, along each axis, from where a window would start if unpadded."""
    tap, taps = w.variable("int", "0"), numel(windows.kernel_shape)
    with w.block("#pragma unroll 9\n" + f"for (; {tap} < {taps}; ++{tap})"):
        at = w.coordinates(whole(tap, taps), windows.kernel_shape)
        rows = zip(at, windows.dilations, windows.before, strict=True)
        yield [w.index(f"({w.text(own)}) * {step} - {pad}") for own, step, pad in rows]


def _inside(w: Writer, at: Sequence[str], sizes: Shape) -> tuple[str, Place]:
    tests = (f"is_within({i}, {w.size(size)})" for i, size in zip(at, sizes, strict=True))
    return " && ".join(tests), joined(map(whole, at, sizes))


def _winners(w: Writer, y: Value, place: Place, x: Value, *, limit: Dim, **geometry: Any) -> str:
    windows, at = Windows(**geometry), w.coordinates(place, y.shape)
    winner, best = w.variable("long long", "-1"), w.variable(held_as(x.dtype), "0")
    with _each_tap(w, windows) as offsets:
        rows = zip(at[2:], windows.strides, offsets, strict=True)
        taps = [w.index(f"({w.text(own)}) * {stride} + {offset}") for own, stride, offset in rows]
        is_inside, tap = _inside(w, taps, x.shape[2:])
        with w.block(f"if ({is_inside})"):
            new = w.element(x, joined([*at[:2], tap]))
            is_better = f"{winner} < 0 || {new} > {best} || {new} != {new}"
            w.lines.append(f"if ({is_better}) {best} = {new}, {winner} = {w.text(tap)};")
    return f"{winner} < 0 ? 0 : {winner}"


def _winnings(
    w: Writer, y: Value, place: Place, g: Value, winners: Value, *, sizes: Shape, **geometry: Any
) -> str:
    windows, at = Windows(**geometry), w.coordinates(place, y.shape)
    total = w.variable(held_as(y.dtype), "0")
    with _each_tap(w, windows) as offsets:
        starts = [w.index(f"{w.text(a)} - {b}") for a, b in zip(at[2:], offsets, strict=True)]
        pairs = list(zip(starts, windows.strides, strict=True))
        is_inside, window = _inside(w, [w.index(f"{a} / {b}") for a, b in pairs], g.shape[2:])
        with w.block(f"if ({' && '.join([is_inside, *(f'{a} % {b} == 0' for a, b in pairs)])})"):
            window = joined([*at[:2], window])
            has_won = f"{w.element(winners, window)} == {w.text(joined(at[2:]))}"
            share = w.element(g, window)
            w.lines.append(f"if ({has_won}) {total} += {share};")
    return total


_RULES: dict[str, Callable[..., str]] = {
    "Identity": lambda w, y, place, x: w.element(x, place),
    "Reshape": lambda w, y, place, x, shape: w.element(x, place),
    "Expand": lambda w, y, place, x, shape: w.broadcast(x, y, place),
    "Transpose": _transpose,
    "Slice": _slice,
    "Pad": _pad,
    "Concat": _concat,
    "Gather": _gather,
    "GatherElements": _elements,
    "Shape": _shape,
    "CumSum": _count,
    "SeededUniform": _uniform,
    "SeededDropout": _dropout,
    "Winners": _winners,
    "Winnings": _winnings,
}
