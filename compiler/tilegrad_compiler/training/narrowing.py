"""Spares the rows that a slice drops, as a classifier that reads one token drops all others.

It comes before the backward pass, which so is spared them too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.shapes import Dim, numel
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Step, Value, current_interpreter, full, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import producer, steps_of
from tilegrad_compiler.operators.layout import narrow

_WORTHWHILE = 2**24  # multiplications
_ELEMENTWISE = frozenset(
    "Add Cast Div Erf Gelu Identity Mul Neg Pow Relu SeededDropout Sigmoid Sqrt Sub Tanh".split()  # noqa: SIM905
)


def narrow_early(graph: ir.Graph, needed: Collection[Value]) -> None:
    """`needed` are the values that are looked at, or whose gradients are."""
    if _narrow_once(graph, needed):  # which may leave a slice of attention's queries
        _narrow_once(graph, needed)


def _narrow_once(graph: ir.Graph, needed: Collection[Value]) -> bool:
    steps, has_changed = live_steps(steps_of(graph), needed), False
    makers = {y: (i, step) for i, step in enumerate(steps) for y in step.outputs}
    uses = Counter([*needed, *(x for step in steps for x in step.inputs)])
    for step in steps:
        if step.operator.name == "Slice" and _drops_most_rows(step):
            region = _made_only_for(step, makers, uses)
            products = (s for s in region if s.operator.name in ("Gemm", "MatMul"))
            if (
                sum(typical(s.outputs[0].size * _first(s).shape[1]) for s in products)
                >= _WORTHWHILE
            ):
                _compute_again(GraphBuilder(graph), step, region, uses)
                has_changed = True
    return has_changed


def _first(step: Step) -> Value:
    return next(filter(None, step.inputs))


def _drops_most_rows(step: Step) -> bool:
    (x, y), settings = (_first(step), step.outputs[0]), step.attributes
    is_of_rows = settings["axes"] == (x.ndim - 2,) and settings["steps"] == (1,)
    return is_of_rows and 4 * typical(y.size) <= typical(x.size)


def _with_rows(step: Step) -> list[Value] | None:
    """The operands of which each row goes into just that row of the result, if that is so."""
    (y, *_), name, settings = step.outputs, step.operator.name, step.attributes
    x, *others = filter(None, step.inputs)
    if name in _ELEMENTWISE:
        own = [v for v in (x, *others) if v.ndim > 1 and v.shape[:-1] == y.shape[:-1]]
        return own if all(v in own or numel(v.shape[:-1]) == 1 for v in (x, *others)) else None
    if name in ("Gemm", "MatMul"):
        is_plain = x.ndim == y.ndim == 2 and not settings.get("transA")
        return [x] if is_plain and all(bias.ndim < 2 for bias in others[1:]) else None
    if name in ("Normalization", "ReduceSum"):
        is_along_rows = settings["axes"] == (x.ndim - 1,) and x.ndim == y.ndim
        return [x] if is_along_rows and all(v.ndim < 2 for v in others) else None
    return [x] if name == "Reshape" and x.shape[-1:] == y.shape[-1:] and x.ndim > 1 else None


def _made_only_for(
    last: Step, makers: dict[Value, tuple[int, Step]], uses: Counter[Value | None]
) -> list[Step]:
    """In order, the steps that work row by row, and whose results go nowhere else."""
    waiting, seen, found = [_first(last)], Counter[Value](), dict[int, Step]()
    while waiting:
        seen[x := waiting.pop()] += 1
        if x in makers and seen[x] == uses[x]:
            number, step = makers[x]
            is_alone = x is step.outputs[0] and not any(uses[y] for y in step.outputs[1:])
            if is_alone and (operands := _with_rows(step)):
                found[number] = step
                waiting += operands
    return [found[number] for number in sorted(found)]


def _compute_again(
    builder: GraphBuilder, last: Step, region: Iterable[Step], uses: Counter[Value | None]
) -> None:
    """Each value becomes a matrix of the rows that are kept."""
    whole, result = _first(last), builder.lift(last.outputs[0])
    (start,), (end,) = last.attributes["starts"], last.attributes["ends"]
    outer, rows = numel(whole.shape[:-2]), numel(last.outputs[0].shape[:-1])
    small: dict[Value, Value] = {}

    def kept(x: Value) -> Value:
        if x not in small:
            blocks = x.reshape(outer, whole.shape[-2], x.shape[-1])
            small[x] = _sliced(blocks, 1, start, end, uses).reshape(rows, x.shape[-1])
        return small[x]

    def again(step: Step, own: Sequence[Value]) -> Value:
        x, name = _first(step), step.operator.name
        if name == "Reshape":
            return kept(x)
        if name == "SeededDropout":  # whose draws go by position in the whole
            ones = full(x.shape, 1, x.dtype)
            return kept(x) * kept(op.SeededDropout(ones, step.inputs[1], **step.attributes))
        is_elementwise = name in _ELEMENTWISE
        inputs = [
            kept(v) if v in own else v.reshape(*v.shape[-1:]) if is_elementwise else v
            for v in filter(None, step.inputs)
        ]
        settings = {k: (1,) if k == "axes" else x for k, x in step.attributes.items()}
        return builder.apply(step.operator, inputs, settings)[0]

    builder.cursor = result.producer()
    with interpreting(builder):
        for step in region:
            builder.origin = step.origin
            small[step.outputs[0]] = again(step, _with_rows(step) or [])
        result.replace_all_uses_with(builder.lift(small[whole].reshape(*last.outputs[0].shape)))


def _sliced(x: Value, axis: int, start: Dim, end: Dim, uses: Counter[Value | None]) -> Value:
    """A slice that is taken before attention and the moves around it, if only it needs them."""
    step = producer(x) if uses[x] == 1 else None
    name, first = (step.operator.name, _first(step)) if step else ("", x)

    def along(v: Value | None) -> Value | None:
        """For an operand that is broadcast."""
        own = axis + v.ndim - x.ndim if v else -1
        return _sliced(v, own, start, end, uses) if v and own >= 0 and v.shape[own] != 1 else v

    if step and name == "Transpose":
        perm = step.attributes["perm"]
        return op.Transpose(_sliced(first, perm[axis], start, end, uses), perm=perm)
    if name == "Reshape" and first.shape[: axis + 1] == x.shape[: axis + 1]:
        part = _sliced(first, axis, start, end, uses)
        return part.reshape(*part.shape[: axis + 1], *x.shape[axis + 1 :])
    if step and name in ("Cast", "Identity", "Mul"):
        return current_interpreter().apply(
            step.operator, list(map(along, step.inputs)), step.attributes
        )[0]
    if step and name == "ScaledAttention" and axis == x.ndim - 2:
        query, key, value, bias, random_state = (*step.inputs, None, None)[:5]
        if not (step.attributes["causal"] or random_state):  # both go by a query's position
            return op.ScaledAttention(along(query), key, value, along(bias), **step.attributes)
    return narrow(x, axis, start, end)
