"""Refuses a graph that is cyclic or damaged, or that would grow beyond measure when inlined."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import Message  # type: ignore[import-untyped]
from onnx.defs import OpSchema

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.capture.onnx_files.nodes import (
    Opsets,
    all_nodes,
    describe,
    schema_of,
    subgraphs,
)
from tilegrad_compiler.errors import Error

_NAMES = frozenset({"name", "input", "output", "op_type", "domain", "dim_param", "key", "value"})


def parts_of(message: Message) -> Iterator[Message]:
    """The message and all within it. Protobuf gives text that is not UTF-8 as bytes."""
    yield message
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        fields = [(message.DESCRIPTOR.fields_by_name["name"], message.name)]
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.message_type:
            items = [value] if isinstance(value, Message) else value
            limits.at_most(limits.NODES, len(items), f"entries in its list '{field.name}'")
            for item in items:
                yield from parts_of(item)
        elif field.type == field.TYPE_STRING and field.name in _NAMES:
            for text in [value] if isinstance(value, str | bytes) else value:
                if isinstance(text, bytes):
                    raise Error(f"The model is damaged: the name {text[:60]!r} is not text.")


def check_order(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[str], known: ChainMap[str, None]
) -> None:
    """Each name is defined once in its graph, and before it is used. That rules out cycles."""
    for node in nodes:
        if missing := [name for name in node.input if name and name not in known]:
            raise Error(
                f"Nothing before this node defines its input '{missing[0]}'. The graph is cyclic, "
                "unsorted or incomplete.",
                describe(node),
            )
        for graph in subgraphs(node):
            own = dict.fromkeys(x.name for x in (*graph.input, *graph.initializer))
            check_order(graph.node, (y.name for y in graph.output), known.new_child(own))
        for name in filter(None, node.output):
            if name in known.maps[0]:
                raise Error(f"The value '{name}' is defined twice.", describe(node))
            known[name] = None
    if missing := [name for name in outputs if name not in known]:
        raise Error(f"Nothing in the graph defines its output '{missing[0]}'.")


def check_operands(nodes: Iterable[onnx.NodeProto], opsets: Opsets) -> None:
    for node in all_nodes(nodes):
        if not (node.output and _has_its_inputs(node, schema_of(node, opsets))):
            raise Error("The node has too few or too many inputs, or no output.", describe(node))


def _has_its_inputs(node: onnx.NodeProto, schema: OpSchema | None) -> bool:
    if schema is None:
        return True
    pairs = zip(schema.inputs, node.input, strict=False)
    # Old files leave out the `roi` of Resize, so only the last required input must be there.
    given = [
        name for formal, name in pairs if formal.option == OpSchema.FormalParameterOption.Single
    ]
    return schema.min_input <= len(node.input) <= schema.max_input and all(given[-1:])


class _Size(NamedTuple):
    nodes: int = 0
    bytes: int = 0
    depth: int = 0


def check_growth(model: onnx.ModelProto) -> None:
    """Measures the graph as it would be with its functions inlined, without inlining them."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], _Size | None] = {}

    def of_nodes(nodes: Iterable[onnx.NodeProto], level: int) -> _Size:
        limits.at_most(limits.NESTING, level, "levels of functions and subgraphs")
        count = size = depth = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            attributes = [
                *node.attribute,
                *(functions[key].attribute_proto if key in functions else ()),
            ]
            graphs = [g for a in attributes for g in (*a.graphs, *[a.g] * a.HasField("g"))]
            inner = of_nodes((n for graph in graphs for n in graph.node), level + 1)
            body = of_function(key, level + 1) if key in functions else _Size()
            copies = max(body.nodes, 1)  # each node of a body may take the call's attributes
            count += 1 + body.nodes + copies * inner.nodes
            size += body.bytes + copies * (inner.bytes + _bytes_of(attributes))
            depth = max(depth, 1 + inner.depth + body.depth)
            limits.at_most(limits.NODES, count, "nodes or more")
            limits.at_most(limits.FILE_BYTES, size, "bytes of attributes or more")
        return _Size(count, size, limits.at_most(limits.NESTING, depth, "levels of functions"))

    def of_function(key: tuple[str, str, str], level: int) -> _Size:
        if key not in sizes:
            sizes[key] = None
            sizes[key] = of_nodes(functions[key].node, level)
        if (size := sizes[key]) is None:
            raise Error(f"The function {key[1]} calls itself, which ONNX does not allow.")
        return size

    of_nodes(model.graph.node, 0)


def _bytes_of(attributes: Iterable[onnx.AttributeProto]) -> int:
    return sum(a.ByteSize() for a in attributes)
