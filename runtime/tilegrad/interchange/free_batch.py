"""Makes one graph for every batch size from traces at a few.

The traces must have the same steps. Each number in them must be the same in all, or follow the
batch size by one simple formula.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from tilegrad_compiler.capture.onnx_files.sizes import positions
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64, NDArray
from tilegrad_compiler.core.shapes import Symbol, numel, replaced
from tilegrad_compiler.core.values import Array, Origin, Value, constant, interpreting
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import origin_of, steps_of, value_of

BATCH = Symbol.named("batch")
_CHANGES = "What the model computes changes with the batch size."


def generalized(traces: Mapping[int, ir.Graph]) -> ir.Graph:
    """Raises an error that says where the model depends on its batch size in another way."""
    sizes, graphs, builder = list(traces), list(traces.values()), GraphBuilder()
    merged: dict[tuple[Value | None, ...], Value] = {}

    def operand(*values: Value | None) -> Value | None:
        if all(isinstance(x, Array) for x in values):
            return _constant(sizes, [x.data for x in values if isinstance(x, Array)])
        _expect(values in merged or not any(values))
        return merged.get(values)

    require_same_steps(graphs)
    for sources in zip(*(graph.inputs for graph in graphs), strict=True):
        values = tuple(map(value_of, sources))
        like = Value(_setting(sizes, [x.shape for x in values]), values[0].dtype)
        merged[values] = builder.input(str(sources[0].name), like)
    try:
        with interpreting(builder):
            for steps in zip(*map(steps_of, graphs), strict=True):
                builder.origin = (first := steps[0]).origin
                _expect(len({(s.operator, len(s.inputs), *s.attributes) for s in steps}) == 1)
                inputs = list(map(operand, *(step.inputs for step in steps)))
                attributes = {
                    key: _setting(sizes, [step.attributes[key] for step in steps])
                    for key in first.attributes
                }
                results = builder.apply(first.operator, inputs, attributes)
                outputs = zip(*(step.outputs for step in steps), strict=True)
                merged.update(zip(outputs, results, strict=True))
            builder.origin = Origin()
            for sources in zip(*(graph.outputs for graph in graphs), strict=True):
                result = operand(*map(value_of, sources))
                assert result
                builder.output(str(sources[0].name), result)
    except Error as error:
        raise Error(error.message, str(builder.origin)) from None
    except TypeError:  # a shape rule did arithmetic that symbols lack
        raise Error("An operator needs the batch size as a number.", str(builder.origin)) from None
    return builder.graph


def require_same_steps(graphs: Collection[ir.Graph]) -> None:
    _expect(len({tuple(x.name for x in (*g.inputs, *g.outputs)) for g in graphs}) == 1)
    for nodes in zip_longest(*graphs):
        if len({node and node.op_type for node in nodes}) > 1:
            raise Error(_CHANGES, str(origin_of(next(filter(None, nodes)))))


def _expect(condition: object) -> None:
    if not condition:
        raise Error(_CHANGES)


def _setting(sizes: Sequence[int], values: Sequence[Any]) -> Any:
    """A shape or an attribute, with symbols for multiples of the batch size or of its square."""
    first = values[0]
    if all(value == first for value in values):
        return first
    if isinstance(first, tuple):
        _expect(len(set(map(len, values))) == 1)
        return tuple(_setting(sizes, items) for items in zip(*values, strict=True))
    for power in (1, 2) if isinstance(first, int) and first > 0 else ():
        factor = first // sizes[0] ** power
        if list(values) == [factor * size**power for size in sizes]:
            return numel([factor, *[BATCH] * power])
    raise Error(f"A size or setting follows the batch size in no simple way: {list(values)}.")


def _constant(sizes: Sequence[int], arrays: Sequence[NDArray]) -> Value:
    """The same in all, linear in the batch size, or a ramp along the batch, as `arange` gives."""
    first, dtype = arrays[0], arrays[0].dtype
    _expect(all(x.dtype == dtype for x in arrays))
    if all(x.shape == first.shape and x.tobytes() == first.tobytes() for x in arrays):
        return Array(first)
    shape, wide = _setting(sizes, [x.shape for x in arrays]), FLOAT64 if dtype in FLOATS else INT64
    arrays = [x.astype(wide) for x in arrays]
    if shape == first.shape:
        slope = ((arrays[1] - arrays[0]) / (sizes[1] - sizes[0])).astype(wide)
        start, along = arrays[0] - slope * sizes[0], constant(BATCH, wide)
        guesses = [start + slope * size for size in sizes]
    else:
        axis = next(axis for axis, size in enumerate(shape) if isinstance(size, Symbol))
        start = arrays[0].take([0], axis)
        slope, column = arrays[0].take([1], axis) - start, replaced((1,) * first.ndim, axis, -1)
        along = positions(shape[axis]).reshape(shape[axis], *[1] * (first.ndim - axis - 1))
        guesses = [start + slope * np.arange(x.shape[axis]).reshape(column) for x in arrays]
    _expect(all(map(np.array_equal, guesses, arrays)))
    return (constant(slope) * along.cast(wide) + constant(start)).cast(dtype)
