"""Makes an export refuse the sizes that its trace is not right for, and names the free ones."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import onnx_ir as ir

from tilegrad.interchange.free_sizes import Generalized
from tilegrad_compiler.capture.reading import holding
from tilegrad_compiler.core.assumptions import Condition
from tilegrad_compiler.core.shapes import numel
from tilegrad_compiler.core.symbols import Dim, Symbol, settled
from tilegrad_compiler.core.values import Origin, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import origin_of, step_of, value_of
from tilegrad_compiler.operators.assertions import confirmed
from tilegrad_compiler.passes.cleanup import remove_dead_code

_NEEDS = "this graph needs "


def add_checks(graph: ir.Graph, found: Generalized, pieces: int) -> None:
    """They stand between an argument and its uses, so that no runtime leaves them out."""
    names = list(found.step.arguments)
    arguments = [x for x in graph.inputs if x.name in names]
    _measure_in_used(graph, arguments)
    used = [x for x in arguments if x.uses()]
    builder, measured = GraphBuilder(graph), set[str]()
    uses = [use for x in used[:1] for use in x.uses() if use.node.op_type != "Shape"]
    with interpreting(builder):
        for x in used:
            layout = found.step.layouts.get(names.index(str(x.name)))
            for axis, size in enumerate(layout.shape if layout else ()):
                if isinstance(size, Symbol):
                    builder.sizes.measure_in(value_of(x), axis, size.text, 1 if axis else pieces)
                    measured.add(size.text)
        checks, ensured = [], set(_ensured_by_convolutions(graph))
        for condition in _conditions(found, measured):
            if (settled(condition.difference), condition.relation) in ensured:
                continue
            complaint = _NEEDS + _renamed(str(condition), found.names)
            builder.origin = Origin(source=condition.location)
            checks.append(confirmed(holding(condition), complaint))
        if checks and uses:
            gated = op.Where(reduce(op.And, checks), value_of(used[0]), 0)
            for node, position in uses:
                node.replace_input_with(position, builder.lift(gated))
    graph.sort()
    remove_dead_code(graph)


def name_sizes(graph: ir.Graph, names: Mapping[str, str]) -> None:
    """For a lowered graph. A runtime's error gives the name of the node that fails."""
    for i, node in enumerate(graph.all_nodes()):
        if (complaint := origin_of(node).complaint).startswith(_NEEDS):
            node.name = f"{complaint} ({i})"
    for inner in (graph, *graph.subgraphs()):
        for x in (*inner.inputs, *(y for node in inner for y in node.outputs)):
            if x.shape:
                x.shape = ir.Shape(
                    [n if isinstance(n, int) else _renamed(str(n), names) for n in x.shape]
                )


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def _conditions(found: Generalized, measured: set[str]) -> Iterator[Condition]:
    """Less those that the inputs' types say, and those on inputs that are left out."""
    for condition in found.step.assumptions.conditions:
        is_declared = all(isinstance(x.replacement, int) for x in condition.difference.unknowns)
        if is_declared or condition in found.needless:
            continue
        for difference in (condition.difference, settled(condition.difference)):
            if isinstance(difference, Symbol) and measured >= {x.text for x in difference.unknowns}:
                yield condition._replace(difference=difference)
                break


def _ensured_by_convolutions(graph: ir.Graph) -> Iterator[tuple[Dim, str]]:
    """Runtimes refuse an input that is smaller than the kernel, unless a stride hides that."""
    for step in (step_of(node) for node in graph if node.op_type == "Conv"):
        sizes = step.outputs[0].shape[2:]
        yield settled(numel(sizes)), "!="  # it follows from each size's own condition
        for size, stride in zip(sizes, step.attributes["strides"], strict=True):
            if stride == 1:
                yield settled(size - 1), ">="


def _measure_in_used(graph: ir.Graph, arguments: Sequence[ir.Value]) -> None:
    """So that labels do not stay an input for their batch size alone."""
    used = [x for x in arguments if any(node.op_type != "Shape" for node in x.consumers())]
    builder = GraphBuilder(graph)
    for node in [node for x in arguments if x not in used for node in x.consumers()]:
        (x,), settings = step_of(node).inputs, step_of(node).attributes
        sizes = x.shape[settings["start"] : settings["end"]] if x else ()
        for other in map(value_of, used):
            if len(sizes) == 1 and sizes[0] in other.shape:
                builder.cursor, axis = node, other.shape.index(sizes[0])
                with interpreting(builder):
                    size = op.Shape(other, start=axis, end=axis + 1)
                node.outputs[0].replace_all_uses_with(builder.lift(size))
                break
    remove_dead_code(graph)
