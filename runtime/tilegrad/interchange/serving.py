"""Lowers a forward pass, with ONNX's own operators where only training needs ours."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from tilegrad.backends.kernels import has_standard_kernel
from tilegrad.backends.standard import lower_to_standard
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.graph.nodes import DOMAIN, GraphValue, step_of


def lower_for_serving(graph: ir.Graph) -> None:
    lower_to_standard(graph, lambda step: has_standard_kernel(step) or bool(_counterpart(step)), ())
    for node in graph.all_nodes():
        if node.domain == DOMAIN and (found := _counterpart(step_of(node))):
            node.domain, node.op_type = "", found[0]
            node.attributes.clear()
            node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(found[1])})
            node.resize_outputs(1)
    for node in [node for node in graph.all_nodes() if node.op_type == "MaxPool"]:
        _keep_nans(node)


def _keep_nans(pool: ir.Node) -> None:
    """ONNX's pooling may pass over one, but a mean of squares is NaN for just those windows."""
    graph, (x, *_), y = pool.graph, pool.inputs, pool.outputs[0]
    assert graph is not None
    if len(pool.outputs) > 1 or y.dtype != ir.DataType.FLOAT:
        return
    largest, squares = ir.Node("", "MaxPool", [x], pool.attributes.values()), ir.node("Mul", [x, x])
    means = ir.Node("", "AveragePool", squares.outputs, pool.attributes.values())
    is_nan = ir.node("IsNaN", means.outputs)
    nodes = [largest, squares, means, is_nan]
    nodes.append(ir.node("Where", [node.outputs[0] for node in (is_nan, means, largest)]))
    ir.convenience.replace_nodes_and_values(graph, pool, [pool], nodes, [y], nodes[-1].outputs)


def _counterpart(step: Step) -> tuple[str, dict[str, Any]] | None:
    name, attributes, (y, *others) = step.operator.name, dict(step.attributes), step.outputs
    if y.dtype != FLOAT32 or any(isinstance(x, GraphValue) and x.source.uses() for x in others):
        return None
    if name == "Gelu":
        return name, attributes
    if name == "MaxPooling":
        kernel = attributes["kernel_shape"]
        fits = len(kernel) <= 3 and max(attributes["pads"]) < min(kernel)
        return ("MaxPool", attributes) if fits else None
    if name == "Normalization" and (axes := attributes["axes"]):
        is_trailing = axes == tuple(range(axes[0], y.ndim))
        if is_trailing and all(x and x.shape == y.shape[axes[0] :] for x in step.inputs[1:]):
            return "LayerNormalization", {"axis": axes[0], "epsilon": attributes["epsilon"]}
    return None
