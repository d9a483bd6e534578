"""A lowered graph as plain data, which is all that running it takes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from tilegrad_compiler.core.shapes import fixed, fixed_shape
from tilegrad_compiler.graph.nodes import origin_of, to_model, value_of


class Image(NamedTuple):
    model: bytes
    inputs: dict[str, int]
    """ONNX's number for the type of each."""
    outputs: dict[str, tuple[int, tuple[int, ...]]]
    """The type and shape of each."""
    failures: dict[str, tuple[str, str]]
    """For each node, the user's line, and what it means if the node fails, where we know."""
    layers: dict[str, str]
    """For each node, its module and phase."""
    elements: int
    """Of the inputs, and of all that the nodes compute."""
    arguments: Sequence[tuple[str, int, tuple[int, ...]]] = ()
    """The name, type and shape of the input for each tensor of a call."""
    zeros: Sequence[tuple[str, int, tuple[int, ...]]] = ()
    """Likewise, the inputs that are always zero."""
    call_sites: Sequence[object] = ()
    """The Python functions that it calls. With any, it cannot be stored."""

    @staticmethod
    def of(graph: ir.Graph, arguments: Sequence[str] = (), zeros: Sequence[str] = ()) -> Image:
        types = {
            x.name: (str(x.name), int(x.dtype or 0), fixed_shape(value_of(x).shape))
            for x in graph.inputs
        }
        for unused in [x for x in graph.inputs if not x.uses()]:
            graph.inputs.remove(unused)
        origins = {str(node.name): origin_of(node) for node in graph.all_nodes()}
        values = [*graph.inputs, *(y for node in graph.all_nodes() for y in node.outputs)]
        return Image(
            to_model(graph).SerializeToString(),
            {str(x.name): int(x.dtype or 0) for x in graph.inputs},
            {
                str(y.name): (int(y.dtype or 0), fixed_shape(value_of(y).shape))
                for y in graph.outputs
            },
            {name: (str(origin), origin.complaint) for name, origin in origins.items()},
            {name: f"{o.module or 'the model'}, {o.phase}" for name, o in origins.items()},
            sum(fixed(value_of(x).size) for x in values),
            [types[name] for name in arguments],
            [types[name] for name in zeros],
        )

    def to_bytes(self) -> bytes:
        return json.dumps(self[1:-1]).encode() + b"\n" + self.model

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        header, _, model = data.partition(b"\n")
        return Image(model, *json.loads(header))
