"""Makes a lowered graph report bad indices, for which most runtimes give zeros without a word."""

from __future__ import annotations

import math

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.symbols import bounds
from tilegrad_compiler.core.values import Array, Origin, Value, constant, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import GraphValue, step_of, value_of

SAFEGUARD = ("safeguard", True)
"""The hint of a `Where(is_bad, 0, indices)`."""

_INDEXING = ("Gather", "GatherElements", "ScatterElements")
_REARRANGING = ("Reshape", "Expand", "Transpose")


def flag_faults(graph: ir.Graph, faults: list[Origin]) -> None:
    """Adds a last output: 0, or the first fault's number in `faults`, counted from 1.

    `faults` grows by each place that can fail. A bad index becomes 0, so the run itself ends well
    on every runtime. Subgraphs must have been flagged already.
    """
    numbers, sound = list[Value](), dict[tuple[Value, Dim], Value]()
    with interpreting(builder := GraphBuilder(graph)):
        for node in list(graph):
            if node.op_type in ("Scan", "If"):
                turns = [value_of(x).shape[0] for x in node.inputs[-1:] if x and x.shape]
                numbers.append(GraphValue(node.outputs[-1], Value(turns, INT64)))
            if node.op_type not in _INDEXING:
                continue
            step, reader, position = step_of(node), node, 1
            table, indices, *_ = filter(None, step.inputs)
            size, (low, high) = table.shape[step.attributes["axis"]], _bounds(indices)
            least = bounds(size)[0]
            if indices.size == 0 or (-least <= low and high < least):
                continue
            while (source := _maker(indices)) and source.op_type in _REARRANGING:
                if source.op_type == "Expand" and bounds(indices.size)[0] < 1:
                    break  # a bad index is harmless if it is repeated no times
                indices, reader, position = _operands(source)[0], source, 0  # fewer, and shared
            if (indices, size) not in sound:
                complaint = step.origin.complaint or "an index or a label is out of range"
                faults.append(step.origin._replace(complaint=complaint))
                builder.origin, limit = step.origin, constant(size, indices.dtype)
                is_bad = (indices < -limit) | (indices >= limit)
                count = is_bad.cast(INT64).sum(range(is_bad.ndim), keepdims=False)
                numbers.append(op.Min(count, 1) * len(faults))
                with builder.attributing(step.origin._replace(hints=(SAFEGUARD,))):
                    safe = op.Where(is_bad, 0, indices)
                sound[indices, size] = sound[safe, size] = safe
            reader.replace_input_with(position, builder.lift(sound[indices, size]))
        builder.output("fault", _first_of(numbers) if numbers else constant(0, INT64))
    if sound:
        graph.sort()


def _first_of(numbers: list[Value]) -> Value:
    row = op.Concat(*(x.reshape(x.size) for x in numbers), axis=0)
    return op.Gather(row, op.ArgMax((row > 0).cast(FLOAT32), axis=0), axis=0).reshape()


def _maker(x: Value) -> ir.Node | None:
    return x.source.producer() if isinstance(x, GraphValue) else None


def _operands(node: ir.Node) -> list[Value]:
    return [value_of(x) for x in node.inputs if x]


def _bounds(x: Value) -> tuple[float, float]:
    """The least and the greatest that an index can be, where that is easy to see."""
    if isinstance(x, Array):
        return int(x.data.min(initial=0)), int(x.data.max(initial=0))
    node = _maker(x)
    if node and node.op_type in (*_REARRANGING, "Slice", "Gather", "GatherElements"):
        return _bounds(_operands(node)[0])
    if node and node.op_type == "Add" and isinstance(offsets := _operands(node)[1], Array):
        (low, high), (least, most) = _bounds(_operands(node)[0]), _bounds(offsets)
        return low + least, high + most
    if node and node.op_type in ("ArgMax", "ArgMin", "TopK") and x is value_of(node.outputs[-1]):
        size = _operands(node)[0].shape[step_of(node).attributes["axis"]]
        return 0, bounds(size)[1] - 1
    return -math.inf, math.inf
