"""Questions about a file's nodes that need no values: their schemas, names and connections."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx.defs import OpSchema

Nodes = Sequence[onnx.NodeProto]
Opsets = Mapping[str, int]

LAYOUT = frozenset(
    {"Identity", "Cast", "CastLike", "Dropout", "ZipMap", "QuantizeDequantize"}
    | {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice"}
)
"""They pass on the elements of their first input, at most rounded."""
_OF_TYPES_ALONE = {"Shape": 0, "Size": 0, "CastLike": 1, "EyeLike": 0}
"""The input of which each reads only the shape or the element type."""


def domain_of(item: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> OpSchema | None:
    return _schema(node.op_type, opsets.get(domain_of(node), 1), domain_of(node))


@cache
def _schema(name: str, version: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, version, domain)
    except (onnx.defs.SchemaError, TypeError):  # the latter for a version beyond 32 bits
        return None


def kind_of(node: onnx.NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".lstrip(".")


def describe(node: onnx.NodeProto) -> str:
    return f"{kind_of(node)} node '{node.name or next(iter(node.output), '')}'"


def layer_of(node: onnx.NodeProto) -> str:
    """The scope of a name such as `/body/body.0/Gemm`, which is `body.0`, or else the name."""
    *scopes, last = str(node.name or node.output[0]).split("/")
    path: list[str] = []
    for parts in (scope.split(".") for scope in scopes if scope):
        path += parts[path[-1:] == parts[:1] :]  # PyTorch repeats a container's name
    return ".".join(path) if scopes else last


@cache
def defaults_of(schema: OpSchema | None) -> dict[str, onnx.AttributeProto]:
    attributes = schema.attributes.items() if schema else ()
    return {name: a.default_value for name, a in attributes if a.default_value.type}


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    given = (a for a in node.attribute if not a.ref_attr_name)
    return {a.name: onnx.helper.get_attribute_value(a) for a in given}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [a.g for a in node.attribute if a.type == a.GRAPH]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and every name that its subgraphs use."""
    inner = list(all_nodes([node]))
    returned = [y.name for n in inner for graph in subgraphs(n) for y in graph.output]
    return [*(name for n in inner for name in n.input), *returned]


def elements_read(node: onnx.NodeProto) -> list[str]:
    unread = _OF_TYPES_ALONE.get(node.op_type)
    return [name for i, name in enumerate(reads(node)) if name and i != unread]


def needed_for(nodes: Nodes, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if any(name and name in wanted for name in node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def can_break(body: onnx.GraphProto) -> bool:
    """Whether a loop computes its condition, rather than pass on a constant or the old one."""
    name = body.output[0].name
    for node in reversed(body.node):
        if name in node.output:
            if node.op_type not in ("Identity", "Cast"):
                return bool(node.op_type != "Constant")
            name = node.input[0]
    return any(x.name == name for x in (body.input[0], *body.input[2:]))
