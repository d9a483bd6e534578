"""Joins each run of native nodes into one node, whose inner values lie in one planned block.

onnxruntime spends more on a small node than we do, and its allocator leaves many gaps.
"""

from __future__ import annotations

from bisect import insort
from typing import Any

import onnx
import onnx_ir as ir

from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.graph.nodes import DOMAIN, attribute_of, hand_over, value_of

_LINE, _LARGE = 64, 2**18  # bytes


def bundled(model: bytes) -> bytes:
    """Done at loading, so that a profile can still see each node."""
    loaded = ir.serde.deserialize_model(onnx.ModelProto.FromString(model))
    for graph in list(loaded.graphs()):
        for run in _runs(graph):
            if len(run) > 1:
                _bundle(graph, run)
    return bytes(ir.serde.serialize_model(loaded).SerializeToString())


def _runs(graph: ir.Graph) -> list[list[ir.Node]]:
    """A run goes on past other nodes, until one may read from it."""
    runs: list[list[ir.Node]] = [[]]
    members: set[ir.Node] = set()
    for node in graph:
        if node.domain == DOMAIN and node.op_type not in ("HostCall", "HandleSignals"):
            runs[-1].append(node)
            members.add(node)
        elif node.op_type in ("Scan", "If") or not members.isdisjoint(node.predecessors()):
            runs.append([])
            members = set()
    return runs


def _bundle(graph: ir.Graph, run: list[ir.Node]) -> None:
    members, made = set(run), dict.fromkeys(y for node in run for y in node.outputs)
    operands = list(dict.fromkeys(x for node in run for x in node.inputs if x not in made))
    results = [y for y in made if y.is_graph_output() or not members.issuperset(y.consumers())]
    numbers = {x: i for i, x in enumerate((*operands, *made))}
    outputs_of = {y: i for i, y in enumerate(results, 1)}
    offsets, size = _planned(run, made.keys() - results)
    attributes: dict[str, Any] = {
        "members": len(run),
        "block": size // 4,
        "types": [int(y.dtype or 0) for y in made],
        "outputs": [outputs_of.get(y, 0) for y in made],
        "sizes": [value_of(y).size for y in made],
        "offsets": [offsets.get(y, 0) // 4 for y in made],
    }
    for i, node in enumerate(run):
        own = {name: attribute.value for name, attribute in node.attributes.items()} | {
            "operator": node.op_type,
            "node": node.name,
            "reads": [numbers[x] for x in node.inputs],
            "writes": [numbers[y] for y in node.outputs],
        }
        attributes |= {f"{i}.{name}": value for name, value in own.items()}
    outputs = [ir.Value(name=y.name, type=y.type, shape=y.shape) for y in results]
    block = ir.val(f"{run[0].name}_block", ir.DataType.FLOAT, [size // 4])
    encoded = [attribute_of(name, value) for name, value in attributes.items()]
    bundle = ir.Node(
        DOMAIN, "Bundle", operands, encoded, outputs=[block, *outputs], name=run[0].name
    )
    graph.insert_after(run[-1], bundle)
    hand_over(results, outputs)
    graph.remove(run, safe=True)


def _planned(run: list[ir.Node], inner: set[ir.Value]) -> tuple[dict[ir.Value, int], int]:
    """Each value's offset, and the bytes in all. Small values lie apart, not to split gaps."""
    last_reader = {x: node for node in run for x in (*node.outputs, *node.inputs)}
    taken: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
    places: dict[ir.Value, tuple[bool, tuple[int, int]]] = {}
    for node in run:
        for y in filter(inner.__contains__, node.outputs):
            size = fixed(value_of(y).size) * value_of(y).dtype.itemsize
            spans = taken[is_large := size > _LARGE]
            start = _first_gap(spans, size := size + -size % _LINE)
            places[y] = is_large, (start, start + size)
            insort(spans, places[y][1])
        for x in inner.intersection((*node.inputs, *node.outputs)):
            if last_reader[x] is node:
                taken[places[x][0]].remove(places[x][1])
    small, large = (
        max((end for is_large, (_, end) in places.values() if is_large == kind), default=0)
        for kind in (False, True)
    )
    offsets = {y: start + small * is_large for y, (is_large, (start, _)) in places.items()}
    return offsets, max(small + large, _LINE)


def _first_gap(spans: list[tuple[int, int]], size: int) -> int:
    free_from = 0
    for start, end in spans:
        if start - free_from >= size:
            break
        free_from = end
    return free_from
