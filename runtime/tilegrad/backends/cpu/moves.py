"""Our kernels that only move elements. onnxruntime's own run on one thread, and end a bundle.

They are chosen after the others, since the passes in between move and cancel transposes.
"""

from __future__ import annotations

import onnx_ir as ir

from tilegrad.backends.cpu.native import kernel
from tilegrad_compiler.core.dtypes import BFLOAT16, FLOAT32
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import OPERATORS, Step, Value, current_interpreter
from tilegrad_compiler.passes.rewriting import Replacement, rewrite


def _cut(x: Value, *, axis: int, start: Dim, size: Dim) -> Value:
    return Value((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)


_PERMUTATION = kernel("Permutation", OPERATORS["Transpose"].infer)
_CONCATENATION = kernel("Concatenation", OPERATORS["Concat"].infer)
_SECTION = kernel("Section", _cut)


def use_native_moves(graph: ir.Graph) -> None:
    rewrite(graph, _taken_over, lambda node: node.op_type in ("Transpose", "Concat", "Slice"))


def _taken_over(step: Step) -> Replacement:
    y, given, apply = step.outputs[0], step.attributes, current_interpreter().apply
    if y.dtype not in (FLOAT32, BFLOAT16):
        return None
    if step.operator.name == "Slice":
        if tuple(given["steps"]) != (1,):
            return None
        (axis,), (start,) = given["axes"], given["starts"]
        return apply(_SECTION, step.inputs, {"axis": axis, "start": start, "size": y.shape[axis]})
    return apply(_CONCATENATION if "axis" in given else _PERMUTATION, step.inputs, given)
