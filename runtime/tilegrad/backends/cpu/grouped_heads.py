"""Lets attention read the keys and values that several queries share, without repeating them."""

from __future__ import annotations

import onnx_ir as ir

from tilegrad.backends.cpu.native import once
from tilegrad_compiler.core.values import Step, Value, current_interpreter
from tilegrad_compiler.graph.nodes import producer, unshaped
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_KEY = {"ScaledAttention": 1, "ScaledAttentionGrad": 3}
"""Its place among each kernel's operands. The value follows it."""


def group_heads(graph: ir.Graph) -> None:
    if any(node.op_type in _KEY for node in graph):
        rewrite(graph, _grouped, lambda node: node.op_type in _KEY)
        remove_dead_code(graph)


def _grouped(step: Step) -> Replacement:
    if step.attributes.get("group") != 1:
        return None
    at, inputs = _KEY[step.operator.name], list(filter(None, step.inputs))
    key, value = (_shared(x) for x in inputs[at : at + 2])
    if not (key and value and key.shape[1] == value.shape[1]):
        return None
    group, inputs[at : at + 2] = inputs[at].shape[1] // key.shape[1], (key, value)
    return current_interpreter().apply(step.operator, inputs, {**step.attributes, "group": group})


def _shared(x: Value) -> Value | None:
    """Of [batch, head, position, feature], without the heads that repeat their neighbours."""
    few = _before_repeating(x)
    return few if few and (few.shape[0], *few.shape[2:]) == (x.shape[0], *x.shape[2:]) else None


def _before_repeating(x: Value) -> Value | None:
    """What an Expand has repeated along the third of five axes, without that axis."""
    if not ((step := producer(x)) and step.inputs and (given := step.inputs[0])):
        return None
    match step.operator.name:
        case "Reshape":
            return _before_repeating(given)
        case "Cast" if few := _before_repeating(given):
            return once(step.operator, [few], step.attributes)[0]
        case "Expand" if x.ndim == 5 and given.shape == (*x.shape[:2], 1, *x.shape[3:]):
            shape = (*x.shape[:2], *x.shape[3:])
            return unshaped(given) if unshaped(given).shape == shape else given.reshape(*shape)
    return None
