"""Joins each run of native nodes into one node, whose inner values lie in one planned block.

onnxruntime spends more on a small node than we do. Our kernels run in no other way, and the bundle
works out their sizes. bundle.cpp reads the text that is written here.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cache, lru_cache

import onnx
import onnx_ir as ir
from onnx import AttributeProto, GraphProto, NodeProto, TypeProto

from tilegrad.backends.cpu.native import kernel_giving
from tilegrad_compiler.core.symbols import Dim, Symbol, Unknown
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import DOMAIN, GraphValue, attribute_of, step_of, unshaped
from tilegrad_compiler.passes.cleanup import remove_dead_code

_LONGEST = 64
"""Nodes of a run. Its operands and its block are freed only at its end."""
_UNKNOWNS = "unknowns"
"""The attribute that names the sizes in a node's last operands."""


def read_through_reshapes(graph: ir.Graph) -> None:
    """A native node is told the shape to read an operand in, so that no Reshape ends its run.

    A barrier reads nothing, and must wait for the Reshape itself.
    """
    for node in (node for node in graph if _is_native(node) and node.op_type != "Barrier"):
        step, views = step_of(node), list[Dim]()
        for position, x in enumerate(step.inputs):
            if x and (stored := unshaped(x)) is not x and isinstance(stored, GraphValue):
                node.replace_input_with(position, stored.source)
                views += position, x.ndim, *x.shape
        if views:
            node.meta["attributes"] = {**step.attributes, "views": tuple(views)}
            node.attributes.add(attribute_of("views", views))
            _settle_types(node, step)
    remove_dead_code(graph)


def _settle_types(node: ir.Node, step: Step) -> None:
    """Its kernel's shape rule would not know what to make of the new operands."""
    node.meta["operator"] = kernel_giving(node.op_type, step.outputs)


def supply_sizes(graph: ir.Graph) -> None:
    """Gives each native node the unknowns that are in its attributes or its results' shapes."""
    builder = GraphBuilder(graph)
    for node in [node for node in graph if _is_native(node)]:
        step = step_of(node)
        lists = [x if isinstance(x, (tuple, list)) else [x] for x in step.attributes.values()]
        dims = (dim for items in (*lists, *(y.shape for y in step.outputs)) for dim in items)
        if unknowns := {x.text: x for d in dims if isinstance(d, Symbol) for x in d.unknowns}:
            builder.cursor, builder.origin = node, step.origin
            node.resize_inputs(len(node.inputs) + len(unknowns))
            for position, x in enumerate(unknowns.values(), len(step.inputs)):
                node.replace_input_with(position, builder.lift(builder.sizes.measured(x)))
            node.attributes.add(ir.AttrStrings(_UNKNOWNS, list(unknowns)))
            _settle_types(node, step)


def bundled(model: bytes, threads: int, key: int = 0, one_by_one: bool = False) -> bytes:
    """Done at loading, so that a profile can still see each node.

    If one bundle is the whole graph, its latest call can be repeated by the `key`.
    """
    loaded = onnx.ModelProto.FromString(model)
    fixed = {x.name for x in loaded.graph.input if not any(d.dim_param for d in _dims(x.type))}
    _bundle_all(loaded.graph, fixed, one_by_one)
    for node in filter(_is_native, all_nodes(loaded.graph)):
        node.attribute.append(onnx.helper.make_attribute("threads", threads))
    if key and _is_one_bundle(loaded.graph):
        loaded.graph.node[0].attribute.append(onnx.helper.make_attribute("key", key))
    return bytes(loaded.SerializeToString())


def _is_one_bundle(graph: GraphProto) -> bool:
    results = sorted(y.name for y in graph.output)
    return [(x.op_type, sorted(x.output)) for x in graph.node] == [("Bundle", results)]


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in _inner_graphs(node):
            yield from all_nodes(inner)


def _is_native(node: ir.Node | NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type != "HostCall"


def _inner_graphs(node: NodeProto) -> list[GraphProto]:
    attributes = node.attribute if node.op_type in ("Scan", "If") else ()
    return [x.g for x in attributes if x.type == AttributeProto.GRAPH]


def _dims(like: TypeProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return list(like.tensor_type.shape.dim)


def _bundle_all(graph: GraphProto, fixed: Set[str], one_by_one: bool) -> None:
    """onnxruntime sees to it that the `fixed` values keep their shapes."""
    fixed = fixed | {x.name for x in graph.initializer}
    reads = Counter(x for node in all_nodes(graph) for x in node.input)
    reads.update(y.name for y in graph.output)
    types = {x.name: x.type for x in (*graph.value_info, *graph.output)}
    nodes: list[NodeProto] = []
    for run in _runs(graph, one_by_one):
        for inner in _inner_graphs(run[0]):
            _bundle_all(inner, fixed, one_by_one)
        nodes.append(_Bundle(run, fixed, reads, types).node() if _is_native(run[0]) else run[0])
    visible = {y for node in nodes for y in node.output}
    declared = [x for x in graph.value_info if x.name in visible]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.value_info.extend(declared)


def _runs(graph: GraphProto, one_by_one: bool) -> Iterator[list[NodeProto]]:
    """A run goes on past other nodes, which come alone, until one may read from it."""
    run: list[NodeProto] = []
    made: set[str] = set()
    others: list[list[NodeProto]] = []  # since its last member
    for node in graph.node:
        if _is_native(node) and not one_by_one:
            if len(run) == _LONGEST:
                yield run
                run, made = [], set()
            yield from others
            run.append(node)
            made.update(node.output)
            others = []
            continue
        if run and (_inner_graphs(node) or not made.isdisjoint(node.input)):
            yield run
            run, made = [], set()
        others.append([node])
    yield from filter(None, (run, *others))


class _Bundle:
    def __init__(
        self,
        run: list[NodeProto],
        fixed: Set[str],
        reads: Counter[str],
        types: dict[str, TypeProto],
    ) -> None:
        self._run, self._types = run, types
        self._values = {y: i for i, y in enumerate(y for node in run for y in node.output)}
        own_reads = Counter(x for node in run for x in node.input)
        results = [y for y in self._values if reads[y] > own_reads[y]] or list(self._values)
        self._results = {y: i for i, y in enumerate(results)}
        operands = [x for x in own_reads if x not in self._values]
        self._operands = sorted(operands, key=lambda x: x not in fixed)
        self._fixed_operands = sum(x in fixed for x in operands)
        self._numbers = {x: i for i, x in enumerate((*self._operands, *self._values))}
        self._sizes = {
            name: self._numbers[x]
            for node in run
            for name, x in zip(_unknowns_of(node)[::-1], node.input[::-1], strict=False)
        }
        self._last_reader = {x: node for node in run for x in (*node.output, *node.input)}

    def node(self) -> NodeProto:
        parts = self._sizes.values(), map(self._value, self._values), map(self._member, self._run)
        return onnx.helper.make_node(
            "Bundle",
            self._operands,
            list(self._results),
            self._run[0].name,
            domain=DOMAIN,
            text=" ".join(map(_list, parts)),
            fixed_operands=self._fixed_operands,
        )

    def _value(self, name: str) -> str:
        number = (like := self._types[name]).tensor_type.elem_type
        dims = _list(
            self._formula(d.dim_param) if d.dim_param else d.dim_value for d in _dims(like)
        )
        return f"{number} {_width(number)} {self._results.get(name, -1)} {dims}"

    def _member(self, node: NodeProto) -> str:
        inputs, outputs = node.input[: len(node.input) - len(_unknowns_of(node))], node.output[:]
        inner = [x for x in dict.fromkeys(inputs + outputs) if x in self._values]
        parts: tuple[Iterable[object], ...] = (
            [self._numbers[x] for x in inputs],
            [self._values[y] for y in outputs],
            [self._values[x] for x in inner if self._last_reader[x] is node],
            [f"{x.name} {_list(self._setting(x))}" for x in node.attribute if x.name != _UNKNOWNS],
        )
        return " ".join([node.op_type, node.name, *map(_list, parts)])

    def _setting(self, attribute: AttributeProto) -> Iterable[object]:
        match attribute.type:
            case AttributeProto.INT:
                return [attribute.i]
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.FLOAT:
                return struct.unpack("i", struct.pack("f", attribute.f))
        return [self._formula(text.decode()) for text in attribute.strings or [attribute.s]]

    def _formula(self, text: str) -> str:
        return _postfix(text, tuple(self._sizes))


def _unknowns_of(node: NodeProto) -> list[str]:
    return [name.decode() for x in node.attribute[-1:] if x.name == _UNKNOWNS for name in x.strings]


@cache
def _width(number: int) -> int:
    return ir.DataType(number).numpy().itemsize


def _list(items: Iterable[object]) -> str:
    words = list(map(str, items))
    return " ".join([str(len(words)), *words])


@lru_cache(1024)
def _postfix(text: str, unknowns: tuple[str, ...]) -> str:
    def terms(dim: Dim) -> Iterator[object]:
        if not isinstance(dim, Symbol):
            yield dim
            return
        for i, (monomial, factor) in enumerate(dim.terms.items()):
            yield factor
            for x in monomial:
                if isinstance(x, Unknown):
                    yield from (f"${unknowns.index(x.text)}", "*")
                else:
                    yield from (*terms(x.numerator), *terms(x.denominator), "/", "*")
            yield from "+" if i else ""

    return ",".join(map(str, terms(Symbol.parse(text))))
