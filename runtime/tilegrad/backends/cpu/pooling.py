"""Rectifies after max pooling and not before it, where there are fewer elements."""

from __future__ import annotations

import onnx_ir as ir

from tilegrad_compiler.core.values import Step, Value, apply, op
from tilegrad_compiler.graph.nodes import GraphValue, producer, step_of
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import Replacement, rewrite


def pool_before_rectifying(graph: ir.Graph) -> None:
    if any(node.op_type == "MaxPooling" for node in graph):
        rewrite(graph, _masked_earlier, lambda node: node.op_type == "ReluGrad")
        remove_dead_code(graph)
        rewrite(graph, _pooled_first, lambda node: node.op_type == "MaxPooling")
        remove_dead_code(graph)


def _masked_earlier(step: Step) -> Replacement:
    """A gradient reaches only the maxima, so they say where it passes."""
    g, rectified = step.inputs
    if not (spreading := producer(g, "MaxPoolingGrad")):
        return None
    pooled, places = spreading.inputs
    pooling = producer(places, "MaxPooling")
    if not (pooling and pooling.inputs[0] is rectified and len(_readers(g)) == 1):
        return None
    masked = op.ReluGrad(pooled, pooling.outputs[0])
    return op.MaxPoolingGrad(masked, places, **spreading.attributes)


def _pooled_first(step: Step) -> Replacement:
    """Only the places of maxima that are zero change, and no gradient may go to those."""
    (x,), (maxima, places) = step.inputs, step.outputs

    def is_masked(reader: Step | None) -> bool:
        if not (reader and reader.operator.name == "MaxPoolingGrad"):
            return False
        masking = producer(reader.inputs[0], "ReluGrad")
        return masking is not None and masking.inputs[1] is maxima

    rectifier = producer(x, "Relu")
    if not (rectifier and len(_readers(x)) == 1 and all(map(is_masked, _readers(places)))):
        return None
    largest, found = apply("MaxPooling", *rectifier.inputs, **step.attributes)
    return [op.Relu(largest), found]


def _readers(x: Value | None) -> list[Step | None]:
    """None stands for the graph's outputs."""
    assert isinstance(x, GraphValue)
    return [*map(step_of, x.source.consumers()), *[None] * x.source.is_graph_output()]
