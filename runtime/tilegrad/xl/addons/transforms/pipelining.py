"""Pipelines, whose micro-batches pass through all stages one after the other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilegrad.xl.errors import check
from tilegrad.xl.graph import gcg
from tilegrad.xl.nodes import enclose
from tilegrad.xl.ops.calls import CallSiteInfo
from tilegrad.xl.tensor import Tensor
from tilegrad.xl.transforms.connections import GradGraphInfo


class Pipelining:
    """What `pipelined_execution` gives."""

    @contextmanager
    def stage(self, index: int) -> Iterator[int]:
        """In estimates the stages work at once, each on another step. `ipu` says where."""
        check(index >= 0, f"Stages count from 0, so there is no stage {index}.")
        graph = gcg()
        outer, graph._stage = graph._stage, int(index)
        try:
            yield index
        finally:
            graph._stage = outer

    def stash_and_restore_activations(
        self, call_info: CallSiteInfo, grad_info: GradGraphInfo
    ) -> dict[Tensor, Tensor]:
        """The forward tensors of the same micro-batch, for a call of the gradient graph."""
        return grad_info.inputs_dict(call_info)


@contextmanager
def pipelined_execution(steps: int) -> Iterator[Pipelining]:
    """Runs the block's operations `steps` times."""
    start = len(gcg()._nodes)
    yield Pipelining()
    enclose(start, steps, is_pipelined=True)
