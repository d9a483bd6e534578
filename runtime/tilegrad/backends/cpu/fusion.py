"""Joins chains of element-wise operators into one kernel, which works on blocks in the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import onnx_ir as ir

from tilegrad.backends.cpu.native import NATIVE, kernel
from tilegrad.backends.cpu.update_operands import is_left_to_update
from tilegrad_compiler.core.dtypes import BFLOAT16, BOOL, FLOAT32
from tilegrad_compiler.core.shapes import Dim, Shape, numel
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Step, Value
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import hand_over, is_read_once, removing, step_of, value_of

_LOGIC = ("Less", "LessOrEqual", "Equal", "Not", "And", "Or")  # these give booleans
INSTRUCTIONS = (
    *(*_LOGIC, "Cast bfloat16", "Where", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Relu", "ReluGrad", "Sigmoid", "Tanh"),
    *("Gelu", "GeluGrad", "Gelu tanh", "GeluGrad tanh"),
)
_RESULTS = {**dict.fromkeys(_LOGIC, BOOL), "Cast bfloat16": BFLOAT16}
_CASTS = ((BOOL, FLOAT32), (BFLOAT16, FLOAT32), (FLOAT32, BFLOAT16))
_FUSABLE = (*INSTRUCTIONS, "Expand")  # which is a Cast that changes nothing
_BOOLEAN_OPERANDS = {"Not": 1, "And": 2, "Or": 2, "Where": 1}  # these come first
_LONGEST = 24  # instructions, so that a chain's blocks fit in the cache
_SHORTEST_RUN = 8  # of a broadcast operand; shorter ones are filled in too slowly


class _Instruction(NamedTuple):
    """As fused.cpp reads it. Values are numbered: the operands, then each instruction's result."""

    code: int
    first: int
    second: int
    third: int
    output: int
    """Which of the kernel's outputs the result is, or -1."""


def _fused_types(*_: Value, shape: Shape, program: Sequence[int], **__: Any) -> list[Value]:
    width = len(_Instruction._fields)
    instructions = (_Instruction(*program[i : i + width]) for i in range(0, len(program), width))
    types = (_RESULTS.get(INSTRUCTIONS[x.code], FLOAT32) for x in instructions if x.output >= 0)
    return [Value(shape[1:], dtype) for dtype in types]


_FUSED = kernel("Fused", _fused_types)


def _inner(operand: Shape, result: Shape) -> Dim | None:
    """For an operand that is broadcast before and after its own axes: the size of those after."""
    sizes = (1,) * (len(result) - len(operand)) + operand
    own = [axis for axis, size in enumerate(sizes) if size != 1]
    if not own or operand == result or numel(operand) == numel(result):
        return 1
    inner = numel(result[own[-1] + 1 :])
    is_contiguous = sizes[own[0] : own[-1] + 1] == result[own[0] : own[-1] + 1]
    run = numel(sizes) if inner == 1 else inner
    return inner if is_contiguous and typical(run) >= _SHORTEST_RUN else None


def is_fusable(step: Step) -> bool:
    y = step.outputs[0]
    name = step.operator.name
    if 0 in y.shape or name not in _FUSABLE:
        return False
    if name == "Cast":
        return (step.inputs[0] and step.inputs[0].dtype, y.dtype) in _CASTS
    types = [BOOL] * _BOOLEAN_OPERANDS.get(name, 0) + [FLOAT32] * 3
    pairs = zip(step.inputs, types, strict=False)
    return all(
        x and x.dtype == dtype and _inner(x.shape, y.shape) is not None for x, dtype in pairs
    )


def fuse_elementwise(graph: ir.Graph) -> None:
    """A chain is open until something else reads from it. It takes its last node's place."""
    with removing(graph) as remove:
        _finish_in_norms(graph, remove)
    chains: dict[ir.Node, list[ir.Node]] = {}
    order, finished = {node: i for i, node in enumerate(graph)}, []

    def close(chain: list[ir.Node]) -> None:
        finished.append(chain)
        for member in chain:
            del chains[member]

    for node in graph:
        is_candidate = node.op_type in _FUSABLE
        joined = (
            [node]
            if is_candidate and is_fusable(step_of(node)) and not is_left_to_update(node)
            else []
        )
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
    builder = GraphBuilder(graph)
    with removing(graph) as remove:
        for chain in [*finished, *{id(chain): chain for chain in chains.values()}.values()]:
            _fuse(builder, sorted(chain, key=order.__getitem__))
            for node in chain:
                remove(node)


def _finish_in_norms(graph: ir.Graph, remove: Callable[[ir.Node], None]) -> None:
    """A norm's kernel takes over the addition and the Relu that alone read its result."""
    order = {node: i for i, node in enumerate(graph)}
    for norm in [node for node in graph if node.op_type == "Normalization"]:
        step, y = step_of(norm), norm.outputs[0]
        is_native = step.operator is NATIVE["Normalization"].kernel
        if not is_native or len(step.inputs) > 3 or step.attributes["rectifies"]:
            continue
        if addition := _only_reader(y, "Add"):
            (other,) = set(filter(None, addition.inputs)) - {y}
            maker = other.producer()
            if other.shape == y.shape and (maker is None or order[maker] < order[norm]):
                norm.resize_inputs(4)
                norm.replace_input_with(3, other)
                hand_over(addition.outputs, [y])
                remove(addition)
        if rectifier := _only_reader(y, "Relu"):
            norm.attributes.add(ir.AttrInt64("rectifies", 1))
            norm.meta["attributes"] = {**step.attributes, "rectifies": 1}
            hand_over(rectifier.outputs, [y])
            remove(rectifier)


def _only_reader(y: ir.Value, name: str) -> ir.Node | None:
    reader = y.consumers()[0] if is_read_once(value_of(y)) else None
    return reader if reader and reader.op_type == name else None


def _fuse(builder: GraphBuilder, chain: list[ir.Node]) -> None:
    steps, made = list(map(step_of, chain)), [node.outputs[0] for node in chain]
    results = [y for y in made if y.is_graph_output() or not set(y.consumers()) <= set(chain)]
    inner = list(map(value_of, made))
    operands = list(dict.fromkeys(x for step in steps for x in step.inputs if x and x not in inner))
    numbers: dict[Value | None, int] = {x: i for i, x in enumerate(operands)}
    program: list[int] = []
    for step, y in zip(steps, made, strict=True):
        first, second, third = islice(cycle(numbers[x] for x in step.inputs), 3)  # spares go unread
        output = results.index(y) if y in results else -1
        if step.operator.name == "Cast" and step.outputs[0].dtype == FLOAT32 and output < 0:
            numbers[value_of(y)] = first  # a chain holds all its values as floats
            continue
        numbers[value_of(y)] = len(operands) + len(program) // len(_Instruction._fields)
        program += _Instruction(_code(step), first, second, third, output)
    shape = inner[0].shape
    inners = tuple(_inner(x.shape, shape) for x in operands)
    attributes: dict[str, Any] = {"shape": (0, *shape), "inners": inners, "program": tuple(program)}
    if made[-1] in results:  # which is written when the operands have been read
        attributes["overwrites"] = 1
    builder.cursor, builder.origin = chain[-1], steps[0].origin
    hand_over(results, list(map(builder.lift, builder.apply(_FUSED, operands, attributes))))


def _code(step: Step) -> int:
    name = "Cast" if step.operator.name == "Expand" else step.operator.name
    if step.outputs[0].dtype == BFLOAT16:
        return INSTRUCTIONS.index("Cast bfloat16")
    is_approximate = step.attributes.get("approximate") == "tanh"
    return INSTRUCTIONS.index(f"{name} tanh" if is_approximate else name)
