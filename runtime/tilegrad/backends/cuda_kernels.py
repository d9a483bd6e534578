"""Keeps a step's nodes on the CUDA provider, and in their own types where it has those."""

from __future__ import annotations

import onnx_ir as ir

from tilegrad.backends.guards import guarding
from tilegrad.backends.kernels import has_standard_kernel, opset_for
from tilegrad.backends.narrow_kernels import keep_narrow
from tilegrad.backends.sessions import CUDA
from tilegrad_compiler.core.dtypes import FLOAT64, INT64
from tilegrad_compiler.core.routines import Tracer
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Array, Step, Value, interpreting
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.legalization import widening_of
from tilegrad_compiler.passes.rewriting import Replacement, rewrite
from tilegrad_compiler.passes.simplification import simplify

_ONE_CONVOLUTION = frozenset({"ConvGradWeight", "SizedConvTranspose"})
"""Widening these before they are expanded would keep them from the tensor cores."""
_ROW = 1024


def is_on_cuda(step: Step) -> bool:
    return has_standard_kernel(step, CUDA)


def has_kernel(step: Step) -> bool:
    """A node falls to the CPU only if neither a wider type nor an expansion can keep it."""
    if step.operator.name in _ONE_CONVOLUTION or is_on_cuda(step):
        return True
    has_other_way = _expands_away(step) or widening_of(step, is_on_cuda)
    return not has_other_way and has_standard_kernel(step)


def _expands_away(step: Step) -> bool:
    """Some expansions are for float64, and only refine the operator's result in float32."""
    if not (step.operator.is_standard and step.operator.expansion):
        return bool(step.operator.expansion)
    with interpreting(tracer := Tracer()):
        step.operator.expand(step.inputs, step.attributes)
    return (
        not any(x.operator is step.operator for x in tracer.steps)
        or step.outputs[0].dtype == FLOAT64
    )


def _rewritten(step: Step) -> Replacement:
    if step.operator.name in _ONE_CONVOLUTION:
        return step.operator.expand(step.inputs, step.attributes)
    (x,), (y,) = filter(None, step.inputs), step.outputs
    is_counting = (
        y.dtype == INT64 and y.ndim == 1 and not step.attributes["reverse"] and _is_ones(x)
    )
    if not (is_counting and typical(y.size) > _ROW**2 // 16):
        return None
    rows = (y.size + _ROW - 1) // _ROW  # its running sum takes time by the square of the length
    table = positions(rows, 1) * _ROW + (positions(_ROW) + 1)
    return narrow(table.reshape(table.size), 0, 0, y.size)


def _is_ones(x: Value) -> bool:
    while (step := producer(x)) and step.operator.name in ("Expand", "Reshape") and step.inputs[0]:
        x = step.inputs[0]
    return isinstance(x, Array) and bool((x.data == 1).all())


def suit_cuda(graph: ir.Graph) -> None:
    graph.opset_imports[""] = opset_for(CUDA)
    concerned = {node for node in graph if node.op_type in (*_ONE_CONVOLUTION, "CumSum")}
    rewrite(graph, _rewritten, concerned.__contains__)
    keep_narrow(graph, is_on_cuda)
    simplify(graph)
    remove_dead_code(graph)


def _adds_as_a_tree(step: Step) -> bool:
    """Such a sum needs no blocks to be accurate."""
    return step.operator.name == "ReduceSum" and step.outputs[0].dtype.kind not in "iub"


GUARDS = suit_cuda, guarding(_adds_as_a_tree)
