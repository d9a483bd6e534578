"""Checks that a graph is well formed."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import inner_graphs, step_of, to_model


def verify_graph(graph: ir.Graph) -> None:
    """Holds every node against its shape rule, and the whole against ONNX's own checker."""
    for node in graph.all_nodes():
        if inner_graphs(node):
            continue
        step = step_of(node)
        declared = list(step.outputs)
        inferred = list(step.operator.output_types(step.inputs, step.attributes))
        if [(y.shape, y.dtype) for y in declared] != [(y.shape, y.dtype) for y in inferred]:
            raise Error(f"{node.op_type} declares {declared}, but gives {inferred}.")
    try:
        onnx.checker.check_model(to_model(graph))
    except onnx.checker.ValidationError as error:
        raise Error(str(error)) from None
