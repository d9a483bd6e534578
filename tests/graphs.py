"""Runs functions of `op` on numpy and on onnxruntime."""

import numpy as np

from graph_checks import verify_graph
from tilegrad.backends.cpu.backend import image_of, lower_for_cpu
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad_compiler.core.values import Array, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.training.program import Output, Program
from tilegrad_compiler.training.step import ALL


class Verifier:
    """An observer that verifies the graph after every pass that has changed it."""

    verified = None

    def __call__(self, stage, graph):
        if (outline := _outline(graph)) != self.verified:
            verify_graph(graph)
            self.verified = outline


def _outline(graph):
    values = [*graph.inputs, *graph.initializers.values(), *(y for n in graph for y in n.outputs)]
    return (
        [(n, n.domain, n.op_type, tuple(n.inputs), list(n.attributes.values())) for n in graph],
        [(x, x.name, x.dtype, tuple(x.shape or ())) for x in values],
        list(graph.outputs),
    )


def on_numpy(function, arrays):
    return [y.data for y in function(*map(Array, arrays))]


def build(function, types):
    builder = GraphBuilder()
    with interpreting(builder):
        outputs = function(*(builder.input(f"x{i}", x) for i, x in enumerate(types)))
    return builder.graph, [builder.output(f"y{i}", y) for i, y in enumerate(outputs)]


def on_cpu(function, arrays, native=True, instruction_set=None, threads=2):
    graph, names = build(function, map(Array, arrays))
    lower_for_cpu(graph, native, Verifier())
    executable = CpuExecutable(image_of(Program(graph)), threads, instruction_set)
    executable.bind({f"x{i}": np.array(x, order="C") for i, x in enumerate(arrays)})
    results = executable.run([], None)
    return [results[name] for name in names]


def program_of(function, types, **fields):
    """Its inputs are the call's arguments."""
    graph, _ = build(function, types)
    outputs = {y.name: Output(ALL, value_of(y)) for y in graph.outputs}
    return Program(graph, [x.name for x in graph.inputs], outputs=outputs, **fields)


def caller(executable):
    return lambda *arrays: [
        y for name, y in sorted(executable.run(list(arrays), np.asarray).items()) if name[0] == "y"
    ]
