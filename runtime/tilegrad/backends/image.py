"""A lowered graph as plain data, which is all that running it takes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tilegrad_compiler.core.shapes import has_symbols
from tilegrad_compiler.core.symbols import Symbol, typical
from tilegrad_compiler.graph.nodes import origin_of, to_model, value_of

NO_MEMORY = "there is not enough memory. Try a smaller batch, with gradientAccumulation"
Dims = tuple[int | str, ...]
"""A symbol is its text."""


class Image(NamedTuple):
    model: bytes
    inputs: dict[str, int]
    """ONNX's number for the type of each."""
    outputs: dict[str, tuple[int, Dims]]
    """The type and shape of each."""
    failures: dict[str, tuple[str, str]]
    """For each node, the user's line, and what it means if the node fails, where we know."""
    layers: dict[str, str]
    """For each node, its module and phase."""
    elements: int
    """Of the inputs, and of all that the nodes compute, at typical sizes."""
    arguments: Sequence[tuple[str, int, Dims]] = ()
    """The name, type and shape of the input for each tensor of a call."""
    zeros: Sequence[tuple[str, int, Dims]] = ()
    """Likewise, the inputs that are always zero."""
    call_sites: Sequence[object] = ()
    """The Python functions that it calls. With any, it cannot be stored."""
    is_symbolic: bool = False
    remarks: Sequence[str] = ()
    """For `explain`."""
    iterations: int = 1
    carried: Mapping[str, str] = {}
    """Those two are the program's, where the graph does not repeat itself."""

    @staticmethod
    def of(graph: ir.Graph, arguments: Sequence[str] = (), zeros: Sequence[str] = ()) -> Image:
        types = {x.name: (str(x.name), int(x.dtype or 0), _dims(x)) for x in graph.inputs}
        graph.inputs[:] = [x for x in graph.inputs if x.uses()]
        origins = {str(node.name): origin_of(node) for node in graph.all_nodes()}
        values = [*graph.inputs, *(y for node in graph.all_nodes() for y in node.outputs)]
        shapes = [value_of(x).shape for x in values]
        return Image(
            to_model(graph).SerializeToString(),
            {str(x.name): int(x.dtype or 0) for x in graph.inputs},
            {str(y.name): (int(y.dtype or 0), _dims(y)) for y in graph.outputs},
            {name: (str(origin), origin.complaint) for name, origin in origins.items()},
            {name: f"{o.module or 'the model'}, {o.phase}" for name, o in origins.items()},
            sum(math.prod(map(typical, shape)) for shape in shapes),
            [types[name] for name in arguments],
            [types[name] for name in zeros],
            is_symbolic=any(map(has_symbols, shapes)),
        )

    def explained(self, error: Exception, cause: str = "") -> tuple[str, str]:
        """The user's line and the cause, for one of onnxruntime's errors."""
        text = str(error)
        nodes = re.findall(r"(?:node_\w+_\d+/?(?:then/|otherwise/)?)+", text)  # the innermost last
        location, complaint = self.failures.get(nodes[-1] if nodes else "", ("", ""))
        cause = cause or complaint or text.rpartition("Status Message: ")[2]
        if not complaint and re.search(r"(?i)out of (data bounds|range|bounds)", cause):
            is_ours = cause.endswith(" is out of range")
            cause = cause if is_ours else f"an index or a label is out of range ({cause.strip()})"
        is_short = re.search("Failed to allocate|bad_alloc|^MemoryError", cause)
        return location, NO_MEMORY if is_short or isinstance(error, MemoryError) else cause

    def remarks_on(self, on_the_cpu: Mapping[str, str]) -> list[str]:
        places = ((kind, self.failures.get(node, [""])[0]) for node, kind in on_the_cpu.items())
        return list(
            dict.fromkeys(
                f"{kind} runs on the CPU" + f", for {at}" * bool(at) for kind, at in places
            )
        )

    def to_bytes(self) -> bytes:
        return json.dumps(self._replace(call_sites=())[1:]).encode() + b"\n" + self.model

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        header, _, model = data.partition(b"\n")
        return Image(model, *json.loads(header))


def _dims(x: ir.Value) -> Dims:
    return tuple(dim.text if isinstance(dim, Symbol) else dim for dim in value_of(x).shape)
