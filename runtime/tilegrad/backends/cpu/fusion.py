"""Joins chains of element-wise operators into one kernel, which works on blocks in the cache."""

from __future__ import annotations

import math

import onnx_ir as ir

from tilegrad.backends.cpu.native import SMALL, hand_over, native_node
from tilegrad_compiler.core.dtypes import BOOL, FLOAT32
from tilegrad_compiler.core.shapes import Shape, fixed_shape
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.graph.nodes import origin_of, step_of, value_of

INSTRUCTIONS = (
    *("Less", "LessOrEqual", "Equal", "Not", "And", "Or", "Where", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Relu", "ReluGrad", "Sigmoid", "Tanh"),
    *("Gelu", "GeluGrad", "Gelu tanh", "GeluGrad tanh"),
)
_COPIES = ("Reshape", "Expand")  # as a Cast that changes nothing
_BOOLEAN_OPERANDS = {"Not": 1, "And": 2, "Or": 2, "Where": 1, "Cast": 1}  # these come first
_LONGEST = 24  # instructions, so that a chain's blocks fit in the cache
_SHORTEST_RUN = 8  # of a broadcast operand; shorter ones are filled in too slowly


def _inner(operand: Shape, result: Shape) -> int | None:
    """For an operand that is broadcast before and after its own axes: the size of those after."""
    sizes = (1,) * (len(result) - len(operand)) + operand
    own = [axis for axis, size in enumerate(sizes) if size != 1]
    if not own or math.prod(fixed_shape(operand)) == math.prod(fixed_shape(result)):
        return 1
    inner = math.prod(fixed_shape(result[own[-1] + 1 :]))
    is_contiguous = sizes[own[0] : own[-1] + 1] == result[own[0] : own[-1] + 1]
    run = inner if inner > 1 else math.prod(fixed_shape(sizes))
    return inner if is_contiguous and run >= _SHORTEST_RUN else None


def is_fusable(step: Step) -> bool:
    y = step.outputs[0]
    name = step.operator.name
    if not isinstance(y.size, int) or not y.size:
        return False
    if name not in INSTRUCTIONS + _COPIES or (name == "Reshape" and y.size > SMALL):
        return False  # onnxruntime reshapes without a copy
    types = [BOOL] * _BOOLEAN_OPERANDS.get(name, 0) + [FLOAT32] * 3
    pairs = zip(step.inputs, types, strict=False)
    fits = all(x and x.dtype == dtype and _inner(x.shape, y.shape) for x, dtype in pairs)
    return fits and (name != "Cast" or y.dtype == FLOAT32)


def fuse_elementwise(graph: ir.Graph) -> None:
    """A chain is open until something else reads from it. It takes its last node's place."""
    _finish_in_norms(graph)
    chains: dict[ir.Node, list[ir.Node]] = {}
    order, finished = {node: i for i, node in enumerate(graph)}, []

    def close(chain: list[ir.Node]) -> None:
        finished.append(chain)
        for member in chain:
            del chains[member]

    for node in graph:
        is_candidate = node.op_type in INSTRUCTIONS or node.op_type in _COPIES
        joined = [node] if is_candidate and is_fusable(step_of(node)) else []
        for before in node.predecessors():
            if (chain := chains.get(before)) and chain is not joined:
                is_alike = before.outputs[0].shape == node.outputs[0].shape
                if joined and is_alike and len(joined) + len(chain) <= _LONGEST:
                    joined += chain
                    chains |= dict.fromkeys(chain, joined)
                else:
                    close(chain)
        if joined:
            chains[node] = joined
    for chain in [*finished, *{id(chain): chain for chain in chains.values()}.values()]:
        _fuse(graph, sorted(chain, key=order.__getitem__))


def _finish_in_norms(graph: ir.Graph) -> None:
    """A norm's kernel takes over the addition and the Relu that alone read its result."""
    order = {node: i for i, node in enumerate(graph)}
    for norm in [node for node in graph if node.op_type == "Normalization"]:
        y = norm.outputs[0]
        if addition := _only_reader(y, "Add"):
            (other,) = set(filter(None, addition.inputs)) - {y}
            maker = other.producer()
            if other.shape == y.shape and (maker is None or order[maker] < order[norm]):
                norm.resize_inputs(4)
                norm.replace_input_with(3, other)
                hand_over(addition.outputs, [y])
                graph.remove(addition, safe=True)
        if rectifier := _only_reader(y, "Relu"):
            norm.attributes.add(ir.AttrInt64("rectifies", 1))
            hand_over(rectifier.outputs, [y])
            graph.remove(rectifier, safe=True)


def _only_reader(y: ir.Value, name: str) -> ir.Node | None:
    readers = [use.node for use in y.uses()]
    is_alone = len(readers) == 1 and not y.is_graph_output()
    return readers[0] if is_alone and readers[0].op_type == name else None


def _fuse(graph: ir.Graph, chain: list[ir.Node]) -> None:
    made = [node.outputs[0] for node in chain]
    reads = {node: node.inputs[: 1 if node.op_type in _COPIES else None] for node in chain}
    operands = list(dict.fromkeys(x for xs in reads.values() for x in xs if x and x not in made))
    results = [y for y in made if y.is_graph_output() or not set(y.consumers()) <= set(chain)]
    numbers: dict[ir.Value | None, int] = {x: i for i, x in enumerate((*operands, *made))}
    program = []
    for node, y in zip(chain, made, strict=True):
        name = "Cast" if node.op_type in _COPIES else node.op_type
        name += " tanh" * (node.meta["attributes"].get("approximate") == "tanh")
        program += [INSTRUCTIONS.index(name), *(numbers[x] for x in (*reads[node],) * 3)][:4]
        program.append(results.index(y) if y in results else -1)
    shape = value_of(made[0]).shape
    inners = [_inner(value_of(x).shape, shape) for x in operands]
    attributes = {"shape": (0, *shape), "inners": inners, "program": program}
    fused = native_node(
        "Fused", operands, attributes, list(map(value_of, results)), origin_of(chain[0])
    )
    graph.insert_after(chain[-1], fused)
    hand_over(results, fused.outputs)
    graph.remove(chain, safe=True)
