"""What gradients reach in a graph, and which nodes cut them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx

from tilegrad_compiler.capture.onnx_files.evaluation import has_rule
from tilegrad_compiler.capture.onnx_files.meanings.quantization import QUANTISED
from tilegrad_compiler.capture.onnx_files.nodes import (
    Nodes,
    Opsets,
    all_nodes,
    describe,
    elements_read,
    schema_of,
)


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
        reached.update(names := elements_read(node))
        cutters = [describe(n) for n in all_nodes([node]) if cuts_gradient(n, opsets)]
        if cutters := cutters or [blocked[name] for name in node.output if name in blocked]:
            blocked.update(dict.fromkeys(names, cutters[0]))
    return {name: blocked[name] for name in sources if name in blocked}, reached
