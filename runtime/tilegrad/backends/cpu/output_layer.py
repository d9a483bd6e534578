"""Makes one kernel of a large output layer, its cross-entropy and their gradients.

That needs logits which nothing else reads, and a loss whose gradient is known before the loss.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cpu.native import NATIVE, kernel
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Step, Value, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import (
    GraphValue,
    ancestors,
    hand_over,
    producer,
    step_of,
    unshaped,
)
from tilegrad_compiler.passes.cleanup import remove_dead_code

_LEAST_CLASSES = 1024
_INPUT, _WEIGHT, _BIAS = range(3)  # as output_layer.cpp numbers the gradients


def _results(
    g: Value, labels: Value, x: Value, w: Value, *_: Value, wanted: Sequence[int], **__: Any
) -> list[Value]:
    shapes = (labels.size, w.shape[1]), w.shape, w.shape[:1]
    return [Value(shape, FLOAT32) for shape in (labels.shape, *(shapes[i] for i in wanted))]


_OUTPUT_LAYER = kernel("OutputLayer", _results)


def fuse_output_layers(graph: ir.Graph) -> None:
    for node in [node for node in graph if node.op_type == "CrossEntropyGrad"]:
        if _fuse(graph, node):
            remove_dead_code(graph)


def _fuse(graph: ir.Graph, backward: ir.Node) -> bool:
    slope = step_of(backward)
    g, logits, labels = filter(None, slope.inputs)
    layer = producer(unshaped(logits), "Product")
    if not (layer and _is_linear(layer, logits)) or slope.outputs[0].dtype != logits.dtype:
        return False
    forward, *others = [x for x in _readers(layer.outputs[0]) if x is not backward] or [None]
    if others or not forward or forward.op_type != "CrossEntropy":
        return False
    loss = step_of(forward)
    is_alike = loss.inputs[1] is labels and loss.inputs[0] is logits
    if not is_alike or loss.attributes["ignored"] != slope.attributes["ignored"]:
        return False
    readers = list(_readers(slope.outputs[0]))
    wanted = [_gradient_from(step_of(x) if x else None, slope.outputs[0], layer) for x in readers]
    if None in wanted or len(set(wanted)) < len(wanted):
        return False
    if forward in ancestors(list(filter(None, backward.inputs))):
        return False

    builder = GraphBuilder(graph)
    builder.cursor, builder.origin = backward, loss.origin
    attributes = {"wanted": tuple(wanted), "ignored": loss.attributes["ignored"]}
    attributes |= {name: layer.attributes[name] for name in ("rounds", "narrow")}
    old = [node.outputs[0] for node in filter(None, (forward, *readers))]
    waiting = _descendants(forward, before=backward)
    with interpreting(builder):
        results = builder.apply(_OUTPUT_LAYER, [g, labels, *layer.inputs], attributes)
        likes = (step_of(node).outputs[0] for node in filter(None, (forward, *readers)))
        new = [
            y.cast(like.dtype).reshape(*like.shape) for y, like in zip(results, likes, strict=True)
        ]
        hand_over(old, list(map(builder.lift, new)))
    graph.insert_after(builder.cursor, waiting)
    return True


def _is_linear(layer: Step, logits: Value) -> bool:
    w, classes = layer.inputs[1], logits.shape[1]
    is_plain = layer.attributes["transB"] and not layer.attributes["transA"]
    return bool(
        is_plain and w and w.shape[:-1] == (classes,) and typical(classes) >= _LEAST_CLASSES
    )


def _gradient_from(step: Step | None, slopes: Value, layer: Step) -> int | None:
    """Which of the layer's gradients a reader of the logits' gradient gives."""
    first, *others = step.inputs if step else [None]
    if not (step and first and first.shape == slopes.shape and unshaped(first) is slopes):
        return None
    if step.operator is NATIVE["ReduceSum"].kernel:
        layout = step.attributes["outer"], step.attributes["inner"]
        return _BIAS if layout == (slopes.shape[0], 1) else None
    if step.operator is not layer.operator or step.attributes["transB"]:
        return None
    is_weights = step.attributes["transA"]
    is_alike = step.attributes["rounds"] == layer.attributes["rounds"] and len(others) == 1
    is_factor = others[0] is layer.inputs[0 if is_weights else 1] and step.outputs[0].ndim == 2
    return (_WEIGHT if is_weights else _INPUT) if is_alike and is_factor else None


def _readers(x: Value) -> Iterator[ir.Node | None]:
    """In any shape. None stands for the graph's outputs."""
    assert isinstance(x, GraphValue)
    yield from [None] * x.source.is_graph_output()
    for node in x.source.consumers():
        yield from _readers(step_of(node).outputs[0]) if node.op_type == "Reshape" else [node]


def _descendants(first: ir.Node, before: ir.Node) -> list[ir.Node]:
    assert first.graph is not None
    found = {first: None}
    for node in first.graph:
        if node is before:
            break
        if not found.keys().isdisjoint(node.predecessors()):
            found[node] = None
    return list(found)[1:]
