"""Calls of one graph from another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral

from tilegrad.xl.errors import check, check_type
from tilegrad.xl.graph import Graph, gcg
from tilegrad.xl.nodes import Call, Repeat, record
from tilegrad.xl.tensor import Operand, Tensor, as_tensor, require_current
from tilegrad_compiler.errors import InvalidValueError

Argument = Operand | list[Tensor] | tuple[Tensor, ...]
InputsDict = Mapping[Tensor, Operand]


class CallSiteInfo:
    """One call, with the caller's tensor for each input and output of the called graph."""

    def __init__(self, node: Call) -> None:
        self._node = node
        self.called_graph = node.graph
        self.inputs, self.outputs = tuple(node.inputs), tuple(node.outputs)

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The caller's tensor for an input or output of the called graph."""
        graph = self.called_graph
        check(
            graph_tensor in (*graph.inputs, *graph.outputs),
            f"{graph_tensor} is neither an input nor an output of {graph}.",
        )
        return self._node.outer(graph_tensor)

    def parent_input(self, idx: int) -> Tensor:
        """The caller's tensor for the input at this position."""
        return self.inputs[idx]

    def parent_output(self, idx: int) -> Tensor:
        """The caller's tensor for the output at this position."""
        return self.graph_to_parent(self.called_graph.outputs[idx])

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The called graph's input or output for one of the caller's tensors."""
        node = self._node
        outer, inner = (*node.inputs, *node.outputs), (*node.arguments(), *node.fetched)
        check(parent_tensor in outer, f"{parent_tensor} is no input or output of this call.")
        return inner[outer.index(parent_tensor)]


def call(
    graph: Graph, *inputs: Argument, inputs_dict: InputsDict | None = None
) -> tuple[Tensor, ...]:
    """Calls a graph, and gives the outputs that the graph has at this moment."""
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph, *inputs: Argument, inputs_dict: InputsDict | None = None
) -> CallSiteInfo:
    """`call`, whose result also maps the graph's tensors to the caller's."""
    arguments = _arguments(graph, inputs, inputs_dict or {})
    node = Call(f"call[{graph.name}]", arguments, [], graph, gcg())
    return CallSiteInfo(_recorded(node, graph.outputs))


def repeat(
    graph: Graph, repeat_count: int, *inputs: Argument, inputs_dict: InputsDict | None = None
) -> tuple[Tensor, ...]:
    """A loop on the device, in which output i becomes input i of the next pass."""
    check_type(repeat_count, Integral, "The count comes after the graph, and before the inputs.")
    count = int(repeat_count)
    check(count >= 0, f"Repeat count must be >= 0, but is {count}.")
    arguments = _arguments(graph, inputs, inputs_dict or {})
    results = graph._results()
    check(
        len(graph.inputs) >= len(results),
        "To repeat a graph, its number of inputs must be greater than or equal to its number of "
        f"outputs, but {graph} has {len(graph.inputs)} and {len(results)}.",
    )
    for x, y in zip(graph.inputs, results, strict=False):
        check(x.spec == y.spec, f"The output {y} does not match {x}, the input that it becomes.")
    node = Repeat(f"repeat[{graph.name}, {count}]", arguments, [], graph, gcg(), count=count)
    return tuple(_recorded(node, results).outputs)


def _recorded(node: Call, outputs: Iterable[Tensor]) -> Call:
    for y in outputs:
        node.fetch(y)
    record(node)
    return node


def _arguments(graph: Graph, inputs: Iterable[Argument], named: InputsDict) -> list[Tensor]:
    """The caller's tensor for each input of `graph`."""
    _require_callable(graph)
    flat = [x for given in inputs for x in (given if isinstance(given, list | tuple) else [given])]
    check(
        len(flat) <= len(graph.inputs),
        f"Too many inputs: {graph} takes {len(graph.inputs)}, but got {len(flat)}.",
    )
    given = dict(zip(graph.inputs, flat, strict=False))
    known = set(graph.inputs)
    for x, operand in named.items():
        check(x in known, f"{x} is not an input of {graph}.")
        check(x not in given, f"The input {x} is specified twice, by position and by name.")
        given[x] = operand
    if missing := [x.name for x in graph.inputs if x not in given]:
        raise InvalidValueError(f"Not enough inputs: {graph} also needs {', '.join(missing)}.")
    arguments = [as_tensor(given[x], x.dtype) for x in graph.inputs]
    require_current(*arguments)
    for x, t in zip(graph.inputs, arguments, strict=True):
        check(t.spec == x.spec, f"The shape or dtype of {t} does not match the input {x}.")
    return arguments


def _require_callable(graph: Graph) -> None:
    check_type(graph, Graph, "`ir.create_graph` makes one.")
    caller = gcg()
    check(graph.ir is caller.ir, f"{graph} belongs to another Ir.")
    check(graph is not graph.ir.main_graph, "The main graph cannot be called.")
    check(
        graph is not caller and all(node.callee is not caller for node in graph._all_nodes()),
        f"{caller} would call itself. Use `ops.repeat` for a loop.",
    )
