"""The passes that a step goes through, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tilegrad_compiler.passes import legalization
from tilegrad_compiler.passes.cleanup import (
    fold_constants,
    merge_common_subexpressions,
    name_outputs_directly,
    remove_dead_code,
)
from tilegrad_compiler.passes.simplification import simplify

Pass = Callable[[ir.Graph], None]
Observer = Callable[[str, ir.Graph], None]
"""Is shown each stage by name. Printing and verifying are observers."""

CLEAN_UP: Sequence[Pass] = (fold_constants, simplify, merge_common_subexpressions, remove_dead_code)


def passes_for(has_kernel: legalization.HasKernel, *guards: Pass) -> Sequence[Pass]:
    def legalize(graph: ir.Graph) -> None:
        legalization.legalize(graph, has_kernel)

    return (
        remove_dead_code,
        *CLEAN_UP,
        legalize,
        *CLEAN_UP,
        *guards,
        legalize,  # again, for what simplifying and guards brought in
        name_outputs_directly,
    )


def run_passes(graph: ir.Graph, passes: Sequence[Pass], observe: Observer) -> None:
    for run in passes:
        run(graph)
        observe(run.__name__, graph)
