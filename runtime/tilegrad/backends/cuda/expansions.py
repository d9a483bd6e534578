"""Spells operators out in the way that suits generated kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cuda.generating.domains import ENOUGH_THREADS, Domain
from tilegrad.backends.cuda.generating.formulas import REDUCTIONS, WINNERS, WINNINGS
from tilegrad.backends.cuda.narrow_kernels import type_before
from tilegrad_compiler.core.dtypes import FLOATS, HALVES, INT64, widened
from tilegrad_compiler.core.shapes import Dim, Shape, numel, replaced
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import (
    Step,
    Value,
    apply,
    constant,
    current_interpreter,
    full,
    in_full_precision,
    op,
)
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.operators.layout import pad
from tilegrad_compiler.operators.reductions import limit_of
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

Rules = dict[str, Callable[..., Replacement]]
_KEPT_SCORES = 2**24  # of one attention; more are computed again for its gradient
_MOST_TURNS = 16


def is_expanded(step: Step) -> bool:
    values = filter(None, (*step.inputs, *step.outputs))
    is_ours = step.operator.name in _EARLY or step.operator.name in _LATE
    return is_ours and not any(0 in x.shape for x in values)


def _expand(rules: Rules, graph: ir.Graph) -> None:
    def expanded(step: Step) -> Replacement:
        rule = partial(rules[step.operator.name], step)
        if not is_expanded(step):
            return None
        if step.operator.name in REDUCTIONS or not _has_halves(step):
            return rule(*step.inputs, **step.attributes)
        return in_full_precision(
            step.operator, step.inputs, step.attributes, lambda xs, a: _listed(rule(*xs, **a))
        )

    rewrite(graph, expanded, lambda node: node.op_type in rules)


def _has_halves(step: Step) -> bool:
    return any(x and x.dtype in HALVES for x in step.inputs)


def _listed(results: Any) -> Sequence[Value]:
    return [results] if isinstance(results, Value) else results


def _as_defined(step: Step, *inputs: Value | None, **attributes: Any) -> Sequence[Value]:
    return step.operator.expand(inputs, attributes)


def _positions(count: Dim, trailing: int = 0) -> Value:
    """A kernel computes these, where it would have to load a constant."""
    return op.CumSum(full((count, *[1] * trailing), 1, INT64), axis=0, reverse=False) - 1


def _shifted(x: Value, axis: int) -> Value:
    return x - op.ReduceMax(x, axes=(axis,), keepdims=True)


def _softmax(_: Step, x: Value, *, axis: int) -> Value:
    return (powers := op.Exp(_shifted(x, axis))) * (1 / powers.sum([axis]))


def _log_softmax(_: Step, x: Value, *, axis: int) -> Value:
    return (x := _shifted(x, axis)) - op.Log(op.Exp(x).sum([axis]))


def _cross_entropy_grad(_: Step, g: Value, logits: Value, labels: Value, *, ignored: int) -> Value:
    column = labels.reshape(labels.size, 1)
    g = op.Where(op.Equal(column, ignored), 0, g.reshape(g.size, 1))
    scaled = op.Exp(op.LogSoftmax(logits, axis=1)) * g
    return op.Where(op.Equal(column, _positions(logits.shape[1])), scaled - g, scaled)


def _max_pooling(_: Step, x: Value, **geometry: Any) -> Sequence[Value]:
    lead, plane = x.shape[:2], numel(x.shape[2:])
    (winners,) = current_interpreter().apply(WINNERS, [x], {**geometry, "limit": plane})
    flat = winners.reshape(*lead, numel(winners.shape[2:]))
    y = op.GatherElements(x.reshape(*lead, plane), flat, axis=2)
    return y.reshape(*winners.shape), winners


def _max_pooling_grad(step: Step, g: Value, winners: Value, *, sizes: Shape) -> Sequence[Value]:
    if not (forward := producer(winners, WINNERS.name)):
        return _as_defined(step, g, winners, sizes=sizes)
    geometry = {key: x for key, x in forward.attributes.items() if key != "limit"}
    return current_interpreter().apply(WINNINGS, [g, winners], {**geometry, "sizes": sizes})


def _weights(
    query: Value, key: Value, bias: Value | None, scale: float, causal: bool, anew: bool = False
) -> Value:
    builder, keys = current_interpreter(), key.swap(-1, -2)
    with builder.attributing(builder.origin._replace(is_deliberate=anew)):
        scores = query @ keys
    scores = scores * scale if bias is None else scores * scale + bias
    if causal:
        rows, columns = scores.shape[-2:]
        scores = scores + op.Where(
            _positions(columns) <= _positions(rows, 1), 0, constant(-math.inf, scores.dtype)
        )
    return op.Softmax(scores, axis=scores.ndim - 1)


def _rounding_like(*operands: Value) -> Callable[[Value], Value]:
    """So that all products of an attention are in 16 bits if its operands are, as in PyTorch."""
    first, *others = map(type_before, operands)
    is_narrow = first in HALVES and all(first == other for other in others)
    return lambda x: x.cast(first).cast(x.dtype) if is_narrow and type_before(x) != first else x


def _dropping(state: Value | None, rate: float, stream: int) -> Callable[[Value], Value]:
    return lambda x: op.SeededDropout(x, state, rate=rate, stream=stream) if state else x


def _attention(
    _: Step,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    state: Value | None = None,
    **given: Any,
) -> Value:
    weights = _weights(query, key, bias, given["scale"], given["causal"])
    weights = _dropping(state, given["rate"], given["stream"])(weights)
    return _rounding_like(query, key, value)(weights) @ value


def _attention_grad(step: Step, g: Value, *inputs: Any, **given: Any) -> Sequence[Value]:
    query, key, value, bias, state, *_ = *inputs, None, None
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2] == g.shape[:-2]:
        return _as_defined(step, g, *inputs, **given)
    rounded = _rounding_like(query, key, value)
    dropped = _dropping(state, given["rate"], given["stream"])
    is_large = typical(numel(query.shape[:-1]) * key.shape[-2]) > _KEPT_SCORES
    weights, g = _weights(query, key, bias, given["scale"], given["causal"], is_large), rounded(g)
    of_value = rounded(dropped(weights)).swap(-1, -2) @ g
    of_weights = dropped(g @ value.swap(-1, -2))
    of_scores = (of_weights - (of_weights * weights).sum([g.ndim - 1])) * weights
    of_scores = rounded(of_scores * given["scale"])
    return of_scores @ key, of_scores.swap(-1, -2) @ query, of_value


def _position_of(reduction: str, _: Step, x: Value, *, axis: int) -> Value:
    is_best = op.Equal(x, apply(reduction, x, axes=(axis,), keepdims=True)[0])
    is_best = is_best | op.IsNaN(x) if x.dtype in FLOATS else is_best
    found = op.Where(is_best, _positions(x.shape[axis], x.ndim - 1 - axis), x.shape[axis] - 1)
    return op.ReduceMin(found, axes=(axis,), keepdims=True)


def _in_two_rounds(step: Step, x: Value, *, axes: Sequence[int], keepdims: bool) -> Value | None:
    """A few long rows would leave most of the GPU idle, so each is cut into several."""
    name, (y,), domain = step.operator.name, step.outputs, Domain.reducing(x.shape, axes)
    if domain.columns == 1:
        return x.reshape(*y.shape)
    threads = max(typical(domain.rows), 1) * domain.lanes
    if domain.turns <= _MOST_TURNS or threads >= ENOUGH_THREADS:
        return None
    axis = min(axis for axis in axes if typical(x.shape[axis]) > 1)
    wanted = min(2 * domain.turns // _MOST_TURNS, 2 * ENOUGH_THREADS // threads)
    count: Dim = 1 << wanted.bit_length() - 1
    size, wide = x.shape[axis], x.cast(widened(x.dtype))
    if typical(size) <= count:
        count = size
        length: Dim = 1
    else:
        length, rest = (size + count - 1) // count, [0] * (x.ndim - 1 - axis)
        neutral = {"ReduceSum": 0, "ReduceProd": 1}.get(name, limit_of(x.dtype, "Max" in name))
        wide = pad(wide, [0, *rest], [length * count - size, *rest], neutral)
    pieces = wide.reshape(*replaced(x.shape, axis, count, length))
    inner = tuple(i + (i >= axis) for i in axes)
    (parts,) = apply(name, pieces, axes=inner, keepdims=True)
    return apply(name, parts, axes=(axis,), keepdims=True)[0].cast(y.dtype).reshape(*y.shape)


_EARLY: Rules = {
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "CrossEntropyGrad": _cross_entropy_grad,
    "MaxPooling": _max_pooling,
    "MaxPoolingGrad": _max_pooling_grad,
    "ScaledAttention": _attention,
    "ScaledAttentionGrad": _attention_grad,
}
_LATE: Rules = {
    **dict.fromkeys(("Gelu", "GeluGrad"), _as_defined),
    "ArgMax": partial(_position_of, "ReduceMax"),
    "ArgMin": partial(_position_of, "ReduceMin"),
    **dict.fromkeys(REDUCTIONS, _in_two_rounds),
}
"""Nothing merges their parts, which would then be kept, or forgets that positions are in range."""


def expand_early(graph: ir.Graph) -> None:
    _expand(_EARLY, graph)


def expand_late(graph: ir.Graph) -> None:
    _expand(_LATE, graph)
