"""A loop whose body is traced once, so that a graph does not grow with the count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any

from tilegrad_compiler.autodiff.walk import backward, upstream
from tilegrad_compiler.core.dtypes import FLOATS, INT64
from tilegrad_compiler.core.routines import Routine, Tracer, host_results
from tilegrad_compiler.core.shapes import Dim, agree, fixed
from tilegrad_compiler.core.values import (
    Thunks,
    Value,
    apply,
    full,
    interpreting,
    op,
    zeros_like,
)
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.random import folded_in
from tilegrad_compiler.operators.table import are_alike, composite, gradient, require

Values = Sequence[Value]
Body = Callable[[list[Value], list[Value]], tuple[Values, Values]]


def scan(
    body: Body, carries: Values, rows: Values = (), length: Dim | None = None, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Runs `carries, outputs = body(carries, one row of each)`, and stacks the outputs.

    `body` may use values from outside. With `reverse`, rows and outputs run from the end.
    """
    length = rows[0].shape[0] if length is None else length
    require(
        all(agree(x.shape[:1], (length,)) for x in rows), f"A loop needs {length} rows of each."
    )
    turn, state = Value((), INT64), [Value(x.shape, x.dtype) for x in carries]
    one_of_each = [Value(x.shape[1:], x.dtype) for x in rows]
    with interpreting(tracer := Tracer(partial(folded_in, number=turn))):
        new, outputs = body(list(state), list(one_of_each))
    require(
        are_alike(new, state),
        f"A loop must keep the shapes and types that it carries, but {state} became {list(new)}.",
    )
    if not length or not (new or outputs):
        return list(carries), [full((0, *y.shape), 0, y.dtype) for y in outputs]
    turns = op.CumSum(full((length,), 1, INT64), axis=0, reverse=False)
    routine = Routine([*state, turn, *one_of_each], tracer.steps, [*new, *outputs])
    results = _run(routine, carries, [turns, *rows], routine.captured, reverse)
    return results[: len(new)], results[len(new) : len(new) + len(outputs)]


def _run(body: Routine, carries: Values, rows: Values, rest: Values, reverse: bool) -> list[Value]:
    body = Routine(body.inputs, body.steps, [*body.outputs, *host_results(body.steps)])
    counts = {"carries": len(carries), "rows": len(rows)}
    return list(apply("Scan", *carries, *rows, *rest, body=body, reverse=reverse, **counts))


def scan_results(body: Routine, carries: int, arguments: Values) -> list[Value]:
    """One turn's new carries and outputs, then its old carries, which the gradient needs."""
    return [*body(*arguments), *arguments[:carries]]


def saved_turns(
    inputs: Values, outputs: Values, body: Routine, carries: int, rows: int
) -> dict[Value, Value]:
    """What differs from turn to turn when the repeatable steps run again, each with its table."""
    tables = [*outputs[len(outputs) - carries :], *inputs[carries:][:rows]]
    return dict(zip(body.inputs, tables, strict=False)) | body.host_results_among(outputs)


def _scan_type(*inputs: Value, body: Routine, carries: int, **_: Any) -> Values:
    stacked = (*body.outputs[carries:], *inputs[:carries])
    return [
        *(Value(x.shape, x.dtype) for x in inputs[:carries]),
        *(Value((inputs[carries].shape[0], *y.shape), y.dtype) for y in stacked),
    ]


@composite("Scan", infer=_scan_type, widens=False)
def _unrolled(*inputs: Value, body: Routine, carries: int, rows: int, reverse: bool) -> Values:
    state, tables, rest = inputs[:carries], inputs[carries:][:rows], inputs[carries + rows :]
    order = slice(None, None, -1 if reverse else 1)
    turns = []
    for i in range(fixed(tables[0].shape[0]))[order]:
        row = [narrow(x, 0, i, i + 1).reshape(*x.shape[1:]) for x in tables]
        results = scan_results(body, carries, [*state, *row, *rest])
        state = tuple(results[:carries])
        turns.append([y.reshape(1, *y.shape) for y in results[carries:]])
    return [*state, *(op.Concat(*parts, axis=0) for parts in zip(*turns[order], strict=True))]


@gradient("Scan")
def _scan_gradient(
    g: Value | Sequence[Value | None], y: Value | Values, *inputs: Value, **attributes: Any
) -> Thunks:
    gradients = [g] if isinstance(g, Value) else g
    outputs = [y] if isinstance(y, Value) else y
    found = cache(lambda: _scan_backwards(gradients, outputs, inputs, **attributes))

    def of_input(position: int) -> Value | None:
        return found().get(position)

    return [partial(of_input, position) for position in range(len(inputs))]


def _scan_backwards(
    g: Sequence[Value | None],
    y: Values,
    inputs: Values,
    body: Routine,
    carries: int,
    rows: int,
    reverse: bool,
) -> dict[int, Value]:
    """Each turn runs the body again from its saved carries, and then its backward pass.

    Gradients of carries are carried, those of rows stacked, and those of the rest added up.
    What is not used of them is pruned when the loop is lowered.
    """
    floats = [i for i, x in enumerate(inputs) if x.dtype in FLOATS]
    carried = [i for i in floats if not carries <= i < carries + rows]
    stacked = [i for i in floats if i not in carried]
    given = {i: seed for i, seed in enumerate(g) if i >= carries and seed is not None}
    totals = {i: Value(inputs[i].shape, inputs[i].dtype) for i in carried}
    seed_rows = {i: Value(seed.shape[1:], seed.dtype) for i, seed in given.items()}
    results = [*body.outputs, *body.inputs[:carries]]
    seeds = [(results[i], x) for i, x in (*totals.items(), *seed_rows.items()) if i < carries]
    seeds += [(results[i], x) for i, x in seed_rows.items()]
    with interpreting(tracer := Tracer()):
        found = backward(body.steps, seeds, [body.inputs[i] for i in floats])
        new = {i: found.get(body.inputs[i]) or zeros_like(body.inputs[i]) for i in floats}
        new.update({i: totals[i] + new[i] for i in carried if i >= carries})
    saved = saved_turns(inputs, y, body, carries, rows)
    routine = Routine(
        [*totals.values(), *seed_rows.values(), *saved, *body.inputs[carries + rows :]],
        [*body.repeatable_steps, *tracer.steps],
        [new[i] for i in (*carried, *stacked)],
    )
    start = [(g[i] if i < carries else None) or zeros_like(inputs[i]) for i in carried]
    tables = [*given.values(), *saved.values()]
    rest = [*inputs[carries + rows :], *routine.captured]
    gradients = zip((*carried, *stacked), _run(routine, start, tables, rest, not reverse))  # noqa: B905
    reached = _reached_inputs(g, body, carries, inputs[carries].shape[0])
    return {i: x for i, x in gradients if i in reached and body.inputs[i] in found}


def _reached_inputs(g: Sequence[Value | None], body: Routine, carries: int, turns: Dim) -> set[int]:
    """Where the unrolled loop has a gradient. A zero in place of none would let a weight decay."""
    results = [*body.outputs, *body.inputs[:carries]]
    stacked = [y for y, seed in zip(results[carries:], g[carries:], strict=True) if seed]

    @cache
    def one_turn_back(live: frozenset[int]) -> frozenset[int]:
        sources = upstream(body.steps, [*stacked, *(results[i] for i in live)])
        return frozenset(i for i, x in enumerate(body.inputs) if x in sources)

    live, others = frozenset(i for i in range(carries) if g[i]), set[int]()
    for turn in count(1):
        reached = one_turn_back(live)
        carried = reached.intersection(range(carries))
        # The number of turns is asked about only if one more would reach something else.
        if (carried == live and reached - carried <= others) or turn > turns:
            break
        live, others = carried, others | (reached - carried)
    return others | live
