"""Folds a served model's batch norms into the layers before them, or else makes each one node."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, NDArray
from tilegrad_compiler.graph.nodes import IR_VERSION

Weights = dict[str, NDArray]
_ZERO = ir.Value(name="zero", const_value=ir.tensor(np.zeros((), FLOAT32)))


def fold(graph: ir.Graph, weights: Weights) -> None:
    """For a lowered graph, whose inputs in `weights` will be stored. It adds to those."""
    for last in list(graph):
        if found := _norm_ending_in(last, weights):
            _replace(graph, last, *found, weights)
    RemoveUnusedNodesPass()(ir.Model(graph, ir_version=IR_VERSION))


def _operands(y: ir.Value | None, kind: str, count: int = 2) -> list[ir.Value | None]:
    node = y and y.producer()
    return list(node.inputs) if node and node.op_type == kind else [None] * count


def _source(x: ir.Value | None) -> ir.Value | None:
    while x and (node := x.producer()) and node.op_type in ("Reshape", "Identity"):
        x = node.inputs[0]
    return x


def _stored(x: ir.Value | None, weights: Weights) -> NDArray | None:
    if x and x.const_value is not None:
        return x.const_value.numpy()
    return weights.get(str(x.name)) if x and x.is_graph_input() else None


def _norm_ending_in(
    last: ir.Node, weights: Weights
) -> tuple[ir.Value, list[ir.Value], float] | None:
    """The parts of `(x - mean) * (gain / sqrt(variance + epsilon)) + shift`."""
    scaled, shift = _operands(last.outputs[0], "Add")
    if last.op_type == "Mul" and not any(
        n.op_type == "Add" and n.inputs[0] is last.outputs[0] for n in last.outputs[0].consumers()
    ):
        scaled, shift = last.outputs[0], _ZERO  # adding it was left out
    centred, factor = _operands(scaled, "Mul")
    (x, mean), (gain, deviation) = _operands(centred, "Sub"), _operands(factor, "Div")
    variance, epsilon = _operands(_operands(deviation, "Sqrt", 1)[0], "Add")
    small, y = _stored(epsilon, weights), last.outputs[0]
    if (
        not (x and x.shape and len(x.shape) > 1 and x.dtype == ir.DataType.FLOAT)
        or x.shape != y.shape
    ):
        return None
    per_channel, tensors = (x.shape[1], *[1] * (len(x.shape) - 2)), []
    for part in (gain, shift, mean, variance):
        array, source = _stored(_source(part), weights), _source(part)
        if not (part and source) or array is None:
            return None
        if array.size > 1 and tuple(part.shape or ()) != per_channel:
            return None
        tensors.append(source)
    fits = small is not None and small.size == 1 and isinstance(x.shape[1], int)
    return (x, tensors, small.item()) if fits and small is not None else None


def _replace(
    graph: ir.Graph,
    last: ir.Node,
    x: ir.Value,
    tensors: list[ir.Value],
    epsilon: float,
    weights: Weights,
) -> None:
    def stored(like: ir.Value, array: NDArray, suffix: str) -> ir.Value:
        if (
            len(like.uses()) == 1
            and like.shape == array.shape
            and like.name in weights
            and not like.is_graph_output()
            and like.consumers()[0] is x.producer()
        ):
            weights[like.name] = array  # nothing else reads it, so it keeps its name
            return like
        name = f"{like.name}.{suffix}"
        while name in weights:
            name += "_"
        weights[name] = array.astype(FLOAT32, copy=False)
        graph.inputs.append(value := ir.val(name, ir.DataType.FLOAT, ir.Shape(array.shape)))
        return value

    assert x.shape
    channels = int(str(x.shape[1]))
    arrays = [np.resize(np.asarray(_stored(part, weights), FLOAT64), channels) for part in tensors]
    gain, shift, mean, variance = arrays
    layer, y = x.producer(), last.outputs[0]
    if (
        layer
        and len(x.uses()) == 1
        and not x.is_graph_output()
        and _has_a_row_for_each_feature(layer)
    ):
        matrix, bias = [*layer.inputs[1:], None][:2]
        rows, own = _stored(matrix, weights), _stored(bias, weights) if bias else np.zeros(channels)
        if matrix and rows is not None and own is not None and own.shape == (channels,):
            factor = gain / np.sqrt(variance + epsilon)
            rows = rows * factor.astype(FLOAT32).reshape(-1, *[1] * (rows.ndim - 1))
            folded = (
                stored(matrix, rows, "folded"),
                stored(tensors[1], (own - mean) * factor + shift, "folded"),
            )
            new = ir.Node("", layer.op_type, [layer.inputs[0], *folded], layer.attributes.values())
            return _put(graph, new, last, y)
    inputs = [
        part if tuple(part.shape or ()) == (channels,) else stored(part, array, "spread")
        for part, array in zip(tensors, arrays, strict=True)
    ]
    return _put(graph, ir.node("BatchNormalization", [x, *inputs], {"epsilon": epsilon}), last, y)


def _has_a_row_for_each_feature(layer: ir.Node) -> bool:
    return layer.op_type == "Conv" or (
        layer.op_type == "Gemm" and layer.attributes.get_int("transB") == 1
    )


def _put(graph: ir.Graph, new: ir.Node, old: ir.Node, y: ir.Value) -> None:
    ir.convenience.replace_nodes_and_values(graph, old, [old], [new], [y], new.outputs)
