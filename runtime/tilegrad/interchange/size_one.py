"""Finds the conditions of an export that rule out a size of 1 for no reason.

Libraries ask `if length > 1` to choose a kernel, and `squeeze()` drops a batch of one. Such a
condition goes if a trace at size 1 has the same arithmetic, and gives the same numbers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tilegrad_compiler.capture.examples import Concrete, with_numpy
from tilegrad_compiler.core.assumptions import Condition
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, NDArray, float_limits
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.symbols import Dim, Symbol, Unknown, evaluated, settled
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.training.step import TracedStep

Trial = Callable[[Mapping[str, int]], tuple[TracedStep, Sequence[NDArray]]]
"""Gives a trace with these numbers for the unknowns, and its arguments."""

_WITHOUT_ARITHMETIC = {
    "Reshape",
    "Transpose",
    "Expand",
    "Slice",
    "Concat",
    "Pad",
    "Cast",
    "ReduceSum",
}


def serves_size_one(
    step: TracedStep, trial: Trial, to_numpy: Callable[[Any], NDArray]
) -> list[Condition]:
    assumptions, needless = step.assumptions, list[Condition]()
    for unknown in assumptions.unknowns:
        if unknown.is_data or unknown.replacement is not None:
            continue
        sizes = {
            x.text: evaluated(_settled(x), assumptions.examples | {unknown.text: 1})
            for x in assumptions.unknowns
            if not x.is_data
        }
        broken = [x for x in assumptions.conditions if not x.holds(sizes)]
        if broken and all(map(_is_about_one, broken)):
            with suppress(Exception):  # as batch norm refuses to train on one sample
                needless += broken * _agree(step, *trial(sizes), sizes, to_numpy)
    return needless


def _settled(unknown: Unknown) -> Dim:
    return settled(Symbol({(unknown,): 1}))


def _is_about_one(condition: Condition) -> bool:
    """Whether it is `size >= 2` or `size != 1`."""
    offset = {">=": -2, "!=": -1}.get(condition.relation)
    unknowns = condition.difference.unknowns
    return condition.difference.terms == {unknowns[:1]: 1, (): offset}


def _agree(
    general: TracedStep,
    special: TracedStep,
    arguments: Sequence[NDArray],
    sizes: Mapping[str, int],
    to_numpy: Callable[[Any], NDArray],
) -> bool:
    if _arithmetic(general) != _arithmetic(special):
        return False
    noise = np.random.default_rng(0).uniform  # an example of zeros would hide a factor
    arguments = [
        (x + noise(0, 1e-2, x.shape)).astype(x.dtype) if x.dtype in FLOATS else x for x in arguments
    ]
    first, second = (_results(step, arguments, sizes, to_numpy) for step in (general, special))
    return len(first) == len(second) and all(map(_are_close, first, second))


def _arithmetic(step: TracedStep) -> Counter[str]:
    """What is done with the floats that come from weights and arguments."""
    reached = {*step.arguments.values(), *(x.value for x in step.state.values())}
    names: Counter[str] = Counter()
    for s in step.steps:
        if s.operator.name != "Shape" and not reached.isdisjoint(s.inputs):
            reached.update(s.outputs)
            is_counted = s.outputs[0].dtype in FLOATS and s.operator.name not in _WITHOUT_ARITHMETIC
            names[s.operator.name] += is_counted
    return +names


def _results(
    step: TracedStep,
    arguments: Sequence[NDArray],
    sizes: Mapping[str, int],
    to_numpy: Callable[[Any], NDArray],
) -> list[NDArray]:
    given = dict(zip(step.arguments.values(), arguments, strict=True))
    given |= {x.value: np.asarray(to_numpy(x.host)) for x in step.state.values()}
    given |= {
        x: np.ones(fixed_shape(x.shape), x.dtype) for x in (step.random_state, step.loss_scale) if x
    }
    twins = Concrete(partial(evaluated, sizes=sizes))
    steps = list(map(twins.step, step.steps))
    wanted = [
        twins[y] for table in (step.outputs, step.changed, step.gradients) for y in table.values()
    ]
    inputs = {
        twin: x.data if isinstance(x, Array) else given[x]
        for x, twin in twins.items()
        if isinstance(x, Array) or x in given
    }
    found = inputs | with_numpy(steps, inputs)
    return [found[y].squeeze() for y in wanted]


def _are_close(a: NDArray, b: NDArray) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype) or a.dtype not in FLOATS:
        return np.array_equal(a, b)
    wide, other = a.astype(FLOAT64), b.astype(FLOAT64)
    slack = (
        16
        * float(float_limits(a.dtype).eps)
        * np.abs(np.nan_to_num(wide, posinf=0, neginf=0)).max(initial=0)
    )
    return np.allclose(wide, other, 0, slack, equal_nan=True)
