"""Gives a kernel its 16-bit operands as they are, where it would round to their type anyway.

Functions compute in float32 between casts. A kernel that takes 16 bits does the same inside.
"""

from __future__ import annotations

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import FLOAT32, HALVES, DType
from tilegrad_compiler.core.values import Step, Value, current_interpreter
from tilegrad_compiler.graph.nodes import GraphValue, producer, step_of
from tilegrad_compiler.passes.legalization import HasKernel
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_ROUNDING_ONCE = frozenset("Add Conv ConvTranspose Gelu Gemm MatMul Mul Softmax Sub Tanh".split())  # noqa: SIM905
_MOVES = frozenset({"Identity", "Reshape", "Slice", "Transpose"})


def keep_narrow(graph: ir.Graph, has_kernel: HasKernel) -> None:
    def narrowed(step: Step) -> Replacement:
        (y,), operands = step.outputs, list(filter(None, step.inputs))
        types = {*map(_type_before, operands), *_types_after(y)}
        if y.dtype != FLOAT32 or len(types) > 1 or (narrow := types.pop()) not in HALVES:
            return None
        if not has_kernel(step._replace(inputs=[Value(x.shape, narrow) for x in operands])):
            return None
        inputs = list(map(_before, operands))
        return current_interpreter().apply(step.operator, inputs, step.attributes)[0].cast(FLOAT32)

    rewrite(graph, narrowed, lambda node: node.op_type in _ROUNDING_ONCE)


def _type_before(x: Value) -> DType:
    step = producer(x)
    if not (step and step.inputs[0] and step.operator.name in (*_MOVES, "Cast")):
        return x.dtype
    return step.inputs[0].dtype if step.operator.name == "Cast" else _type_before(step.inputs[0])


def _before(x: Value) -> Value:
    step = producer(x)
    assert step and step.inputs[0]
    if step.operator.name == "Cast":
        return step.inputs[0]
    return current_interpreter().apply(step.operator, [_before(step.inputs[0])], step.attributes)[0]


def _types_after(y: Value) -> set[DType]:
    assert isinstance(y, GraphValue)
    found = {y.dtype} if y.source.is_graph_output() else set[DType]()
    for node in y.source.consumers():
        if node.op_type == "Cast":
            found.add(step_of(node).outputs[0].dtype)
        elif node.op_type != "Shape":
            found |= _types_after(step_of(node).outputs[0]) if node.op_type in _MOVES else {y.dtype}
    return found
