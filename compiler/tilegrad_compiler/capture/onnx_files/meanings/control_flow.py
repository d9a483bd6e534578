"""Branches, loops and sequences. A subgraph arrives as a function, and a sequence as a list."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.capture.onnx_files.meanings.table import meaning
from tilegrad_compiler.capture.onnx_files.sizes import SizeFollower, dims, elements, integers
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import axis_of, fixed
from tilegrad_compiler.core.values import Value, constant, current_interpreter, full, interpreting
from tilegrad_compiler.functions import shaping
from tilegrad_compiler.interrupts import Scoped
from tilegrad_compiler.operators.branching import branch
from tilegrad_compiler.operators.control_flow import scan

Subgraph = Callable[..., list[Any]]

_turns_around = Scoped(1)
"""The product of the turns that the enclosing loops are known to make."""


@meaning("If")
def _if(condition: Value, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    outer = current_interpreter()
    if (known := outer.known(condition)) is not None:
        return (then_branch if known.item() else else_branch)()

    def traced(way: Subgraph) -> list[Value]:
        with interpreting(SizeFollower(outer)):
            return way()

    return branch(condition, partial(traced, then_branch), partial(traced, else_branch))


@meaning("Loop")
def _loop(
    limit: Value | None,
    going: Value | None,
    *state: Any,
    body: Subgraph,
    can_break: bool,
    outputs: int,
) -> list[Any]:
    """Unrolled, since its turns may differ in their shapes."""
    is_conditional, going, turns = going is not None, going or constant(True), []
    most, around = integers(limit)[0] if limit else math.inf, _turns_around.get()
    for turn in count():
        if turn >= most or (is_conditional and not elements(going).item()):
            break
        total = around * (turn + 1 if is_conditional and can_break else most)
        with _turns_around.using(limits.at_most(limits.TURNS, total, "turns of a loop or more")):
            going, *results = body(constant(turn, INT64), going, *state)
        state = tuple(results[: len(state)])
        turns.append(results[len(state) :])
    if not turns:  # a turn that is thrown away tells the types of the stacked results
        rows = (
            body(constant(0, INT64), going, *state)[1 + len(state) :]
            if outputs > len(state)
            else []
        )
        return [*state, *(full((0, *row.shape), 0, row.dtype) for row in rows)]
    return [*state, *map(shaping.stack, zip(*turns, strict=True))]


@meaning("Scan")
def _scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    carries, outer = len(inputs) - num_scan_inputs, current_interpreter()
    reverse = bool(scan_input_directions and scan_input_directions[0])

    def setting(given: Sequence[int], i: int) -> int:
        return given[i] if given else 0

    def ordered(x: Value, direction: int) -> Value:
        return x if direction == reverse else shaping.flip(x, [0])

    def step(state: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        with interpreting(SizeFollower(outer)):
            results = body(*state, *row)
        return results[:carries], results[carries:]

    rows = [
        ordered(
            shaping.move_axis(x, axis_of(setting(scan_input_axes, i), x.ndim), 0),
            setting(scan_input_directions, i),
        )
        for i, x in enumerate(inputs[carries:])
    ]
    last, stacked = scan(step, inputs[:carries], rows, reverse=reverse)
    for i, y in enumerate(stacked):
        axis = axis_of(setting(scan_output_axes, i), y.ndim)
        last.append(shaping.move_axis(ordered(y, setting(scan_output_directions, i)), 0, axis))
    return last


meaning("OptionalHasElement")(lambda x=None: constant(x is not None))
meaning("OptionalGetElement")(lambda x: [x])
meaning("SequenceEmpty")(lambda dtype=0: [[]])
meaning("SequenceConstruct")(lambda *items: [list(items)])
meaning("SequenceLength")(lambda items: constant(len(items), INT64))
meaning("SequenceAt")(lambda items, at: items[integers(at)[0]])


@meaning("SequenceInsert")
def _insert(items: list[Value], x: Value, at: Value | None = None) -> list[list[Value]]:
    place = integers(at)[0] if at else len(items)
    return [[*items[:place], x, *items[place:]]]


@meaning("SplitToSequence")
def _split(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> list[list[Value]]:
    if split is None or not split.ndim:
        length = integers(split)[0] if split else 1
        limits.at_most(limits.TURNS, fixed(x.shape[axis]) // length, "tensors in a sequence")
    if split is None:
        return [shaping.split(x, 1, axis) if keepdims else shaping.unbind(x, axis)]
    return [shaping.split(x, dims(split) if split.ndim else integers(split)[0], axis)]


@meaning("ConcatFromSequence")
def _join(items: list[Value], axis: int, new_axis: int) -> Value:
    return (shaping.stack if new_axis else shaping.cat)(items, axis)
