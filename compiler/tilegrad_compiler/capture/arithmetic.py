"""`min`, `max` and `math`, for numbers that the step computes. Python's own would read them."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tilegrad_compiler.capture.patches import Patch
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64
from tilegrad_compiler.core.values import Value, constant, op

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sqrt": lambda x: op.Sqrt(x),
    "exp": lambda x: op.Exp(x),
    "log": lambda x, base=None: op.Log(x) / op.Log(base) if base else op.Log(x),
    "pow": lambda x, y: op.Pow(x, y),
    "cos": lambda x: op.Cos(x),
    "sin": lambda x: op.Sin(x),
    "tanh": lambda x: op.Tanh(x),
    "fabs": lambda x: op.Abs(x),
}


def _operands(recorder: Recorder, numbers: tuple[Any, ...]) -> list[Value]:
    """Nothing, unless all are numbers and some are the step's."""
    ours = recorder.number_types
    kinds = set(map(type, numbers))
    if kinds <= {int, float} or not all(issubclass(k, (int, float, *ours)) for k in kinds):
        return []
    recorder.locate()
    return [
        recorder.read(x)
        if issubclass(type(x), ours)
        else constant(x, INT64 if type(x) is int else FLOAT64)
        for x in numbers
    ]


def _function(name: str, recorder: Recorder, original: Any, *numbers: Any) -> Any:
    if not (xs := [x.cast(FLOAT64) for x in _operands(recorder, numbers)]):
        return original(*numbers)
    y = _FUNCTIONS[name](*xs)
    is_excused = reduce(op.Or, map(op.IsNaN, xs))
    recorder.reader.presume(is_excused | ~op.IsNaN(y), "math domain error")
    return recorder.number(y)


def _extreme(beats: Any, recorder: Recorder, original: Any, *numbers: Any, **others: Any) -> Any:
    if others or not numbers[1:] or not (xs := _operands(recorder, numbers)):
        return original(*numbers, **others)
    is_real = any(x.dtype in FLOATS for x in xs)
    xs = [x.cast(FLOAT64 if is_real else INT64) for x in xs]
    best = reduce(lambda old, new: op.Where(beats(new, old), new, old), xs)
    return recorder.number(best) if is_real else recorder.count(best)


PATCHES: list[Patch] = [
    *((math, name, partial(_function, name)) for name in _FUNCTIONS),
    (builtins, "min", partial(_extreme, operator.lt)),
    (builtins, "max", partial(_extreme, operator.gt)),
]
