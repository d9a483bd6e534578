"""Between ONNX nodes and the steps of the operator table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from tilegrad_compiler.core.shapes import Dim, Symbol, has_symbols, with_symbols
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import (
    OPERATORS,
    Array,
    Operator,
    Origin,
    Step,
    Value,
)
from tilegrad_compiler.errors import Error, UnsupportedError

OPSET = 20
IR_VERSION = 10
DOMAIN = "tilegrad"
START = ir.Node("", "Start", ())
"""As a builder's cursor: before all nodes."""

_NO_ORIGIN = Origin()


class GraphValue(Value):
    """A value of a graph."""

    __slots__ = ("source",)

    def __init__(self, source: ir.Value, like: Value) -> None:
        super().__init__(with_symbols(settled, like.shape), like.dtype)
        self.source = source
        source.dtype = ir.DataType.from_numpy(like.dtype)
        source.shape = ir.Shape([d if isinstance(d, int) else str(d) for d in self.shape])
        source.meta["value"] = self


def value_of(source: ir.Value) -> Value:
    """The one `Value` that stands for `source`; an `Array` if it is a constant."""
    value: Value | None = source.meta.data.get("value")  # as below, past a slow wrapper
    if value is not None:
        return value
    if source.const_value is not None:
        source.meta["value"] = value = Array(source.const_value.numpy())
        return value
    if source.shape is None or source.dtype is None:
        raise Error(f"The value {source.name} has no declared type.")
    dims = [d if isinstance(d, int) else Symbol.parse(str(d)) for d in source.shape]
    return GraphValue(source, Value(dims, source.dtype.numpy()))


def domain_of(operator: Operator) -> str:
    return "" if operator.is_standard else DOMAIN


def origin_of(node: ir.Node) -> Origin:
    origin: Origin = node.meta.data.get("origin", _NO_ORIGIN)
    return origin


def step_of(node: ir.Node) -> Step:
    """A builder's node knows its operator, which may be a row of a back end's own table."""
    meta = node.meta.data
    operator = meta.get("operator") or OPERATORS.get(node.op_type)
    if operator is None or (domain_of(operator), operator.name) != (node.domain, node.op_type):
        raise UnsupportedError(f"{node.op_type} is not in the operator table.")
    if "attributes" not in meta:
        meta["attributes"] = _attributes(node, operator)
    inputs = [x for i, x in enumerate(node.inputs) if i not in operator.static_inputs]
    return Step(
        operator,
        [None if x is None else value_of(x) for x in inputs],
        meta["attributes"],
        [value_of(y) for y in node.outputs],
        meta.get("origin", _NO_ORIGIN),
    )


def steps_of(graph: ir.Graph) -> list[Step]:
    return [step_of(node) for node in graph]


def is_read_once(x: Value | None) -> bool:
    """By one node, and not as a result of the graph."""
    return (
        isinstance(x, GraphValue) and len(x.source.uses()) == 1 and not x.source.is_graph_output()
    )


def producer(value: Value | None, name: str | None = None) -> Step | None:
    """The step that makes `value`. With a name, only if it applies that operator."""
    node = value.source.producer() if isinstance(value, GraphValue) else None
    return step_of(node) if node is not None and name in (None, node.op_type) else None


def unshaped(x: Value) -> Value:
    """What `x` was before any reshaping."""
    while step := producer(x, "Reshape"):
        x = step.inputs[0] or x
    return x


def _attributes(node: ir.Node, operator: Operator) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, attribute in node.attributes.items():
        if name == "to":
            found[name] = ir.DataType(attribute.value).numpy()
        elif name not in operator.fixed_attributes:
            found[name] = _frozen(attribute.value)
    for position, name in operator.static_inputs.items():
        source = node.inputs[position]
        if source is None or source.const_value is None:
            raise UnsupportedError(f"{operator.name} needs a constant for its {name}.")
        found[name] = _frozen(source.const_value.numpy().tolist())
    return found


def _frozen(value: Any) -> Any | tuple[Dim, ...]:
    return tuple(value) if isinstance(value, list) else value


def attribute_of(name: str, value: Any) -> ir.Attr:
    """onnx_ir is slow to find the type of a sequence of integers, which is the commonest."""
    if isinstance(value, (tuple, list)) and all(type(x) is int for x in value):
        return ir.AttrInt64s(name, value)
    if has_symbols(value):  # as text, which `Symbol.parse` reads
        is_single = isinstance(value, Symbol)
        return (
            ir.AttrString(name, str(value))
            if is_single
            else ir.AttrStrings(name, [*map(str, value)])
        )
    return ir.convenience.convert_attribute(name, value)


def to_model(graph: ir.Graph) -> onnx.ModelProto:
    if any(str(x.name).startswith("val_") for x in graph.inputs):  # as unnamed values are called
        NameFixPass()(ir.Model(graph, ir_version=IR_VERSION))
    return ir.serde.serialize_model(
        ir.Model(graph, ir_version=IR_VERSION, producer_name="tilegrad")
    )


def ancestors(values: Sequence[ir.Value]) -> set[ir.Node]:
    """Every node that the values depend on."""
    found: set[ir.Node] = set()
    waiting = list(values)
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            waiting += filter(None, node.inputs)
    return found


def inner_graphs(node: ir.Node) -> list[ir.Graph]:
    """Those of one of ONNX's own loops and branches, which are no steps."""
    attributes = node.attributes.values() if node.op_type in ("Scan", "If") else ()
    return [x.value for x in attributes if x.type == ir.AttributeType.GRAPH]


def hand_over(old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    """The new values take the places of the old ones, and the names of those that are outputs."""
    for source, target in zip(old, new, strict=False):
        if source.is_graph_output():
            target.name = source.name
            _replace_output(source, target)
        source.replace_all_uses_with(target)


def _replace_output(old: ir.Value, new: ir.Value) -> None:
    """onnx_ir would search all the outputs for each."""
    assert old.graph is not None
    outputs, positions = old.graph.outputs, old.graph.meta.setdefault("positions", {})
    while old.is_graph_output():
        if old not in outputs[(at := positions.get(old, -1)) : at + 1]:
            positions.update((y, i) for i, y in enumerate(outputs))
        positions[new] = position = positions.pop(old)
        outputs[position] = new


@contextmanager
def removing(graph: ir.Graph) -> Iterator[Callable[[ir.Node], None]]:
    """Gives a function that cuts off an unread node. All leave the graph together, at the end,
    since each removal reads all its outputs."""
    removed: list[ir.Node] = []

    def remove(node: ir.Node) -> None:
        node.resize_inputs(0)
        removed.append(node)

    yield remove
    graph.remove(removed, safe=True)


def is_in(node: ir.Node | None, graph: ir.Graph) -> bool:
    """And is not being removed."""
    return node is not None and node.graph is graph and bool(node.inputs)
