"""For providers that take 64-bit operators and silently compute them in 32 bits, as OpenVINO does.

That is harmless for indices and hyper-parameters, but ruins the random number generator.
"""

from __future__ import annotations

import onnx_ir as ir

from tilegrad.backends.interface import FAILED, UpdateError
from tilegrad_compiler.core.dtypes import FLOAT32, INT32, INT64, NDArray
from tilegrad_compiler.core.shapes import has_symbols
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_compiler.graph.nodes import origin_of
from tilegrad_compiler.passes.cleanup import remove_dead_code

NARROW = frozenset({"OpenVINOExecutionProvider"})


def lacks_guard(step: Step) -> bool:
    """Whether its guard would add in float64."""
    name, x = step.operator.name, step.inputs[0]
    if name == "ReduceSum" and x and x.dtype == FLOAT32:
        return has_symbols([x.shape[axis] for axis in step.attributes["axes"]])
    return name == "CumSum"


def refuse_float64(graph: ir.Graph, provider: str) -> None:
    for node in graph.all_nodes():
        if any(y.dtype == ir.DataType.DOUBLE and y.shape for y in node.outputs):
            raise UnsupportedError(
                f"{provider} would compute float64 as float32. Use float32, or the CPU's provider.",
                str(origin_of(node)),
            )


def refuse_wide_integers(name: str, x: NDArray, provider: str) -> None:
    """An index that is cut to 32 bits may land in range."""
    if x.dtype == INT64 and (x != x.astype(INT32)).any():
        raise UpdateError(f"{FAILED}: '{name}' is out of range for the 32 bits of {provider}.")


def split_off_random_numbers(graph: ir.Graph, provider: str) -> ir.Graph | None:
    """Moves what depends on the random state alone to a graph whose results become inputs."""
    state = next((x for x in graph.inputs if x.name == RANDOM_STATE and x.uses()), None)
    if state is None:
        return None
    known, drawn, moved = {None, state, *graph.initializers.values()}, [state], set()
    for node in graph:
        if known.issuperset(node.inputs) and node.op_type not in ("If", "Scan"):
            known.update(node.outputs)
            if not set(drawn).isdisjoint(node.inputs):
                drawn += node.outputs
                moved.add(node)
    used = [x for x in drawn if not moved.issuperset(x.consumers())]
    if state in used:
        raise UnsupportedError(
            f"{provider} has no 64-bit integers, which random numbers inside a loop need. Train "
            "without gradient accumulation and replicas, or without dropout."
        )
    results = list(dict.fromkeys([*used, *(x for x in drawn if x.is_graph_output())]))
    draws = ir.convenience.extract(graph, [state], results)
    for x in results:
        if x.is_graph_output():
            graph.outputs.remove(x)
        graph.inputs.append(given := ir.Value(name=x.name, type=x.type, shape=x.shape))
        x.replace_all_uses_with(given)
    remove_dead_code(graph)
    return draws
