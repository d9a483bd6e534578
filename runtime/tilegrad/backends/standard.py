"""Lowers a graph to the operators that ONNX itself defines."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tilegrad.backends.guards import guarding
from tilegrad.backends.kernels import has_standard_kernel
from tilegrad_compiler.core.values import Origin
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.graph.nodes import DOMAIN, origin_of, step_of
from tilegrad_compiler.passes import loops
from tilegrad_compiler.passes.faults import flag_faults
from tilegrad_compiler.passes.legalization import HasKernel
from tilegrad_compiler.passes.pipeline import Pass, passes_for, run_passes


def lower_to_standard(
    graph: ir.Graph,
    has_kernel: HasKernel = has_standard_kernel,
    guards: Sequence[Pass] = (guarding(),),
    faults: list[Origin] | None = None,
) -> None:
    """With a list for `faults`, the graph reports them in a last output, as `flag_faults` says."""
    run_passes(graph, passes_for(has_kernel, *guards), lambda *_: None)
    for node in graph:
        if node.op_type == "HostCall":
            raise UnsupportedError(
                f"{step_of(node).attributes['function'].name} runs on the host, so a graph of "
                "standard ONNX operators cannot hold it. Write it with tensor operators.",
                str(origin_of(node)),
            )
    loops.lower_loops(graph, lambda body: lower_to_standard(body, has_kernel, guards, faults))
    if faults is not None:
        flag_faults(graph, faults)
    graph.opset_imports.pop(DOMAIN, None)
