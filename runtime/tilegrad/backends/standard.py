"""Lowers a graph to the operators that ONNX itself defines."""

from __future__ import annotations

import onnx_ir as ir

from tilegrad.backends.kernels import has_standard_kernel
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.graph.nodes import DOMAIN, origin_of, step_of
from tilegrad_compiler.passes import loops
from tilegrad_compiler.passes.legalization import HasKernel
from tilegrad_compiler.passes.pipeline import passes_for, run_passes


def lower_to_standard(graph: ir.Graph, has_kernel: HasKernel = has_standard_kernel) -> None:
    run_passes(graph, passes_for(has_kernel), lambda *_: None)
    for node in graph:
        if node.op_type == "HostCall":
            raise UnsupportedError(
                f"{step_of(node).attributes['function'].name} runs on the host, so a graph of "
                "standard ONNX operators cannot hold it. Write it with tensor operators.",
                str(origin_of(node)),
            )
    loops.lower_loops(graph, lambda body: lower_to_standard(body, has_kernel))
    graph.opset_imports.pop(DOMAIN, None)
