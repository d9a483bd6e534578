"""What a graph's structure says about its tensors: which are weights, and what gradients reach."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
from onnx.defs import OpSchema

from tilegrad_compiler.capture.onnx_files.evaluation import has_rule
from tilegrad_compiler.capture.onnx_files.meanings.quantization import QUANTISED
from tilegrad_compiler.capture.onnx_files.nodes import (
    Nodes,
    Opsets,
    all_nodes,
    describe,
    reads,
    schema_of,
)
from tilegrad_compiler.core.dtypes import FLOATS, NDArray, float_limits

_OF_TYPES_ALONE = {"Shape": 0, "Size": 0, "CastLike": 1, "EyeLike": 0}
"""The input of which each reads only the shape or the element type."""


def _elements_read(node: onnx.NodeProto) -> list[str]:
    unread = _OF_TYPES_ALONE.get(node.op_type)
    return [name for i, name in enumerate(reads(node)) if name and i != unread]


def _is_setting(node: onnx.NodeProto, position: int) -> bool:
    """Whether an input steers its operator, as the bounds of `Clip` do."""
    schema = schema_of(node, {"": onnx.defs.onnx_opset_version()})  # old ones do not say
    if node.op_type == "Range" or (node.op_type == "Upsample" and position):
        return True
    if schema is None or position >= min(len(schema.inputs), len(node.input)):
        return False
    formal = schema.inputs[position]
    is_marked = (
        formal.differentiation_category == OpSchema.DifferentiationCategory.NonDifferentiable
    )
    return (
        is_marked or formal.name.endswith("_scale") or position == _OF_TYPES_ALONE.get(node.op_type)
    )


def statistics(nodes: Nodes) -> set[str]:
    found = {
        name for n in all_nodes(nodes) if n.op_type == "BatchNormalization" for name in n.input[3:]
    }
    for node in reversed(nodes):
        if node.op_type in ("Identity", "Cast") and node.output[0] in found:
            found.add(node.input[0])
    return found


def weights(
    nodes: Nodes, tensors: Mapping[str, NDArray], inputs: Iterable[str], outputs: Iterable[str]
) -> list[str]:
    """The float initializers, less statistics, settings, scalars and masks."""
    varying = set(inputs)
    for node in nodes:
        if not varying.isdisjoint(_elements_read(node)):
            varying.update(filter(None, node.output))
    operands = varying | set(outputs)
    for node in reversed(nodes):
        if not operands.isdisjoint(node.output):
            operands.update(x for i, x in enumerate(reads(node)) if x and not _is_setting(node, i))
    operands -= statistics(nodes)
    return [name for name, x in tensors.items() if name in operands and _looks_learned(x)]


def exporters_verdicts(graph: onnx.GraphProto) -> dict[str, bool]:
    """Whether a tensor is a weight, where PyTorch's exporter has left a note that tells."""
    verdicts = {}
    for value in graph.value_info:
        notes = {entry.key: entry.value for entry in value.metadata_props}
        sources = notes.get("pkg.onnxscript.optimizer.folded_from", "")
        if kind := notes.get("pkg.torch.export.graph_signature.InputSpec.kind"):
            verdicts[value.name] = kind == "PARAMETER"
        elif "'arange" in sources and "weight'" not in sources:  # a table, such as of rotations
            verdicts[value.name] = False
    return verdicts


def _looks_learned(x: NDArray) -> bool:
    if x.dtype not in FLOATS or not (x.ndim and x.size):
        return False
    limit = min(float(float_limits(x.dtype).max), 1e9)  # what a mask adds to a score
    return not (np.abs(x) >= limit).any()


def gives_only_indices(node: onnx.NodeProto, opsets: Opsets) -> bool:
    """Whether its results are positions or truths, whose gradient is rightly zero."""
    schema = schema_of(node, opsets)
    whole = {"tensor(int64)", "tensor(bool)"}
    return schema is not None and all(set(formal.types) <= whole for formal in schema.outputs)


def cuts_gradient(node: onnx.NodeProto, opsets: Opsets) -> bool:
    if gives_only_indices(node, opsets):
        return False
    return node.op_type in QUANTISED or not has_rule(node, opsets)


def cut_off(
    nodes: Nodes, opsets: Opsets, sources: Collection[str], outputs: Iterable[str]
) -> dict[str, str]:
    """The sources of which no output has the whole gradient, and a node that cuts it."""
    walks = [walk_back(nodes, opsets, sources, name) for name in outputs]
    whole = {name for blocked, reached in walks for name in reached - blocked.keys()}
    return {
        name: node for blocked, _ in walks for name, node in blocked.items() if name not in whole
    }


def walk_back(
    nodes: Nodes, opsets: Opsets, sources: Collection[str], output: str
) -> tuple[dict[str, str], set[str]]:
    """The sources that reach `output` through a node that cuts, and all that reaches it."""
    reached, blocked = {output}, dict[str, str]()
    for node in reversed(nodes):
        if reached.isdisjoint(node.output) or gives_only_indices(node, opsets):
            continue
        reached.update(names := _elements_read(node))
        cutters = [describe(n) for n in all_nodes([node]) if cuts_gradient(n, opsets)]
        if cutters := cutters or [blocked[name] for name in node.output if name in blocked]:
            blocked.update(dict.fromkeys(names, cutters[0]))
    return {name: blocked[name] for name in sources if name in blocked}, reached
