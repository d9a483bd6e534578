"""Joins chains of element-wise operators into one kernel, which works on blocks in the cache."""

from __future__ import annotations

import math

import onnx_ir as ir

from tilegrad.backends.native import hand_over, native_node
from tilegrad_compiler.core.dtypes import BOOL, FLOAT32
from tilegrad_compiler.core.shapes import Shape, fixed_shape
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.graph.nodes import origin_of, step_of, value_of

INSTRUCTIONS = (
    *("Less", "LessOrEqual", "Equal", "Not", "And", "Or", "Where", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Relu", "ReluGrad", "Sigmoid", "Tanh"),
    *("Gelu", "GeluGrad", "Gelu tanh", "GeluGrad tanh"),
)
_BOOLEAN_OPERANDS = {"Not": 1, "And": 2, "Or": 2, "Where": 1, "Cast": 1}  # these come first
_ALWAYS = {"Gelu", "GeluGrad", "ReluGrad", "Sigmoid", "Where"}  # onnxruntime has no good kernel
_LONGEST = 24  # instructions, so that a chain's blocks fit in the cache
_SHORTEST_RUN = 8  # of a broadcast operand; shorter ones are filled in too slowly


def _inner(operand: Shape, result: Shape) -> int | None:
    """For an operand that is broadcast before and after its own axes: the size of those after."""
    sizes = (1,) * (len(result) - len(operand)) + operand
    own = [axis for axis, size in enumerate(sizes) if size != 1]
    if not own or sizes == result:
        return 1
    inner = math.prod(fixed_shape(result[own[-1] + 1 :]))
    is_contiguous = sizes[own[0] : own[-1] + 1] == result[own[0] : own[-1] + 1]
    run = inner if inner > 1 else math.prod(fixed_shape(sizes))
    return inner if is_contiguous and run >= _SHORTEST_RUN else None


def is_fusable(step: Step) -> bool:
    y = step.outputs[0]
    name = step.operator.name
    if name not in INSTRUCTIONS or not isinstance(y.size, int) or not y.size:
        return False
    types = [BOOL] * _BOOLEAN_OPERANDS.get(name, 0) + [FLOAT32] * 3
    pairs = zip(step.inputs, types, strict=False)
    fits = all(x and x.dtype == dtype and _inner(x.shape, y.shape) for x, dtype in pairs)
    return fits and (name != "Cast" or y.dtype == FLOAT32)


def fuse_elementwise(graph: ir.Graph) -> None:
    """A chain is open until something else reads from it. It takes its last node's place."""
    chains: dict[ir.Node, list[ir.Node]] = {}
    order, finished = {node: i for i, node in enumerate(graph)}, []

    def close(chain: list[ir.Node]) -> None:
        finished.append(chain)
        for member in chain:
            del chains[member]

    for node in graph:
        joined = [node] if node.op_type in INSTRUCTIONS and is_fusable(step_of(node)) else []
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
        if len(chain) > 1 or chain[0].op_type in _ALWAYS:
            _fuse(graph, sorted(chain, key=order.__getitem__))


def _fuse(graph: ir.Graph, chain: list[ir.Node]) -> None:
    made = [node.outputs[0] for node in chain]
    operands = list(dict.fromkeys(x for node in chain for x in node.inputs if x and x not in made))
    results = [y for y in made if y.is_graph_output() or not set(y.consumers()) <= set(chain)]
    numbers: dict[ir.Value | None, int] = {x: i for i, x in enumerate((*operands, *made))}
    program = []
    for node, y in zip(chain, made, strict=True):
        name = node.op_type + " tanh" * (node.meta["attributes"].get("approximate") == "tanh")
        program += [INSTRUCTIONS.index(name), *(numbers[x] for x in (*node.inputs,) * 3)][:4]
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
