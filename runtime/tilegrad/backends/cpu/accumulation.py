"""Adds up the micro-batches' gradients in place. A loop would keep several copies of each total.

What it carries instead is a token, which is zero, and which a reader of the total waits for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from operator import itemgetter

import onnx_ir as ir

from tilegrad.backends.cpu.native import kernel
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.shapes import has_symbols
from tilegrad_compiler.core.values import Step, Value, constant, current_interpreter
from tilegrad_compiler.operators.table import same_type
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_TOKEN = Value((), FLOAT32)
ADD_IN_PLACE = kernel("AddInPlace", lambda *_: same_type(_TOKEN))
_ZEROS = kernel("Zeros", lambda like, shape, width: Value(shape[1:], like.dtype))


def zeros(like: Value) -> Value:
    """In storage of their own, which kernels may write to."""
    attributes = {"shape": (0, *like.shape), "width": like.dtype.itemsize}
    return current_interpreter().apply(_ZEROS, [constant(0, like.dtype)], attributes)[0]


def accumulate_in_place(graph: ir.Graph) -> None:
    if loops := {node for node in graph if node.op_type == "Scan"}:
        rewrite(graph, _with_totals_outside, loops.__contains__)
        remove_dead_code(graph)


def _with_totals_outside(loop: Step) -> Replacement:
    starts = {i: current_interpreter().known(x) for i in _summed(loop) if (x := loop.inputs[i])}
    if not (summed := [i for i, start in starts.items() if start is not None and not start.any()]):
        return None
    apply, zero = current_interpreter().apply, constant(0, FLOAT32)
    totals = {i: zeros(loop.outputs[i]) for i in summed}
    new = _converted(loop, {i: (zero, total) for i, total in totals.items()})
    results = apply(new.operator, new.inputs, new.attributes)
    return [totals[i] + y if i in totals else y for i, y in enumerate(results)]


def _summed(loop: Step) -> list[int]:
    """The carries that are totals of gradients. They are only added to."""
    body: Routine = loop.attributes["body"]
    reads = Counter([*(x for step in body.steps for x in step.inputs), *body.outputs])
    totals: set[tuple[Value | None, Value]] = set()
    for step in body.steps:
        if step.operator.name == "Scan":
            totals.update((step.inputs[i], step.outputs[i]) for i in _summed(step))
        elif step.operator.name == "Add" and step.origin.phase == "accumulation":
            totals.add((step.inputs[0], step.outputs[0]))
    pairs = zip(body.inputs[: loop.attributes["carries"]], body.outputs, strict=False)
    return [
        i
        for i, (old, new) in enumerate(pairs)
        if (old, new) in totals and reads[old] == reads[new] == 1 and _is_plain(old)
    ]


def _is_plain(x: Value) -> bool:
    return x.dtype == FLOAT32 and not has_symbols(x.shape) and 0 not in x.shape


def _converted(loop: Step, given: Mapping[int, tuple[Value, Value]]) -> Step:
    """For these carries it takes a token and a total, and gives a token."""
    body: Routine = loop.attributes["body"]
    taken = {body.inputs[i]: (same_type(_TOKEN), same_type(body.inputs[i])) for i in given}
    renamed = {body.outputs[i]: same_type(_TOKEN) for i in given}
    renamed |= {x: token for x, (token, _) in taken.items()}
    makers = {y: position for position, step in enumerate(body.steps) for y in step.outputs}
    steps: list[tuple[float, Step]] = []
    for position, step in enumerate(body.steps):
        own = {i: taken[x] for i, x in enumerate(step.inputs) if x in taken}
        place: float = position
        if own and step.operator.name == "Scan":
            step = _converted(step, own)
        elif own:  # as early as it can be, which frees the gradient
            gradient = step.inputs[1]
            step = step._replace(operator=ADD_IN_PLACE, inputs=[*own[0], gradient])
            place = makers.get(gradient or _TOKEN, position) + 0.5
        steps.append((place, step._replace(outputs=[renamed.get(y, y) for y in step.outputs])))
    new = Routine(
        [*(renamed.get(x, x) for x in body.inputs), *(total for _, total in taken.values())],
        [step for _, step in sorted(steps, key=itemgetter(0))],
        [renamed.get(y, y) for y in body.outputs],
    )
    inputs = [given[i][0] if i in given else x for i, x in enumerate(loop.inputs)]
    inputs += [total for _, total in given.values()]
    return loop._replace(inputs=inputs, attributes={**loop.attributes, "body": new})
