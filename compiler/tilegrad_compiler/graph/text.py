"""Prints a graph, one node to a line."""

from __future__ import annotations

import onnx_ir as ir

from tilegrad_compiler.core.values import OPERATORS, Array
from tilegrad_compiler.graph.nodes import origin_of, value_of


def format_graph(graph: ir.Graph) -> str:
    numbers: dict[ir.Value, int] = {}

    def name(source: ir.Value | None) -> str:
        if source is None:
            return "None"
        if isinstance(value := value_of(source), Array):
            return str(value.data.tolist()) if value.data.size <= 8 else f"constant {value}"
        if source.is_graph_input() or source.is_graph_output():
            return str(source.name)
        return f"%{numbers.setdefault(source, len(numbers))}"

    lines = [f"input {name(x)}: {value_of(x)}" for x in graph.inputs]
    for node in graph:
        operator = OPERATORS.get(node.op_type)
        implied = operator.fixed_attributes if operator else ()
        operands = [name(x) for x in node.inputs] + [
            f"{key}={ir.DataType(a.value).numpy() if key == 'to' else a.value}"
            for key, a in node.attributes.items()
            if key not in implied
        ]
        results = ", ".join(f"{name(y)}: {value_of(y)}" for y in node.outputs)
        call = f"{node.domain}.{node.op_type}".lstrip(".")
        origin = origin_of(node)
        note = f"{origin.phase} {origin.module}".strip()
        lines.append(f"{results} = {call}({', '.join(operands)})  # {note}")
    return "\n".join([*lines, f"return {', '.join(map(name, graph.outputs))}"])
