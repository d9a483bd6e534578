"""Lowers what one replica's IPUs hold and do, for the simulator's estimate."""

from __future__ import annotations

from collections import Counter
from functools import cache

from tilegrad.xl import nodes
from tilegrad.xl.graph import Graph
from tilegrad.xl.ir import Ir
from tilegrad.xl.lowering import Cell, Collective, Frame, Lowering, Replicated, buffers_of
from tilegrad.xl.remote import RemoteBuffer
from tilegrad.xl.tensor import type_of
from tilegrad_compiler.core.dtypes import INT32
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Origin, Placement, Value, current_interpreter
from tilegrad_compiler.functions.shaping import stack
from tilegrad_compiler.operators.control_flow import Body
from tilegrad_compiler.training.program import Program
from tilegrad_sim.costs.transfers import TRANSFER
from tilegrad_sim.pods.pipeline import OVERLAP, Overlap


class OneReplica(Lowering):
    """Remote buffers stay off the chip, and each stream has one transfer at a time."""

    def __init__(self, ir: Ir) -> None:
        super().__init__(ir)
        self.replicas = self.transfers = 1
        self._tokens: dict[int, Cell] = {}
        self._first_stage = 0  # of the present pipeline, or the only one between two pipelines
        self._pipeline: Overlap | None = None

    def _origin(self, node: nodes.Node) -> Origin:
        stage = self._first_stage + (self.stage if self._pipeline else 0)
        hints = ((OVERLAP, self._pipeline),) if self._pipeline else ()
        return node.origin._replace(placement=Placement(stage=stage, ipu=self.ipu), hints=hints)

    def _block(self, node: nodes.Block, frame: Frame) -> None:
        """A pipeline is lowered once, in stages of its own. The simulator counts its steps."""
        if self._pipeline or not node.is_pipelined:
            return super()._block(node, frame)
        first = self._first_stage + 2  # so that what earlier stages send is not stashed
        stop = first + 1 + max((x.stage or 0 for x in node.graph._all_nodes()), default=0)
        self._first_stage, self._pipeline = first, Overlap(range(first, stop), node.count)
        self._run(node.graph, frame)
        self._first_stage, self._pipeline = stop, None
        return None

    def _open_buffers(self) -> None:
        for ipu in sorted({0, *_ipus_of(self.ir.main_graph)}):
            self._tokens[ipu] = self._lasting("token", Value((), INT32))

    def _changed_by(self, graph: Graph) -> list[Cell]:
        return list(self._tokens.values())

    def _loop(
        self, graph: Graph, count: int, body: Body, carries: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The simulator keeps a loop in one stage of one IPU, so any other is unrolled."""
        has_stages = any(isinstance(x, nodes.Block) and x.is_pipelined for x in graph._all_nodes())
        if not (count and (has_stages or _ipus_of(graph) - {self.ipu})):
            return super()._loop(graph, count, body, carries)
        passes = []
        for _ in range(count):
            new, outputs = body(carries, [])
            carries = list(new)
            passes.append(outputs)
        return carries, [stack(column) for column in zip(*passes, strict=True)]

    def _remote_load(self, node: nodes.RemoteLoad, rows: Replicated) -> Replicated:
        return self._transfer("Load", rows, type_of(node.buffer._spec))

    def _remote_store(self, node: nodes.RemoteStore, rows: Replicated, new: Replicated) -> None:
        self._transfer("Store", [*rows, *new], Value((), INT32))

    def _anew(self, node: nodes.Anew, values: Replicated, others: Replicated) -> Replicated:
        if any(values[0] is first[0] for first in self.lasting.values()):  # a weight needs no copy
            return values
        return self._transfer("Copy", values, values[0])

    def _collective(self, node: Collective, values: Replicated) -> Replicated:
        replicas = node.group.group_size if node.group else self.ir.replication_factor
        like, kind = type_of(node.outputs[0].spec), type(node).__name__
        if replicas == 1:
            return [values[0].reshape(*like.shape)]
        if isinstance(node, nodes.Shard):
            kind = "ReduceScatter" if node.reduction else "Copy"
        return self._transfer(kind, values, like, replicas)

    def _transfer(
        self, kind: str, inputs: Replicated, like: Value, replicas: int = 1
    ) -> Replicated:
        token = self._tokens[self.ipu]
        attributes = {"kind": kind, "replicas": replicas, "shape": like.shape, "to": like.dtype}
        y, *token.values = current_interpreter().apply(
            TRANSFER, [*token.values, *inputs], attributes
        )
        return [y]


def _ipus_of(graph: Graph) -> set[int]:
    return {node.ipu for node in graph._all_nodes() if node.ipu is not None}


def remote_bytes(ir: Ir) -> dict[int, int]:
    """By IPU. A buffer is beside the first that uses it."""
    homes: dict[RemoteBuffer, int] = {}

    @cache
    def visit(graph: Graph, callers: int) -> None:
        for node in graph._nodes:
            ipu = callers if node.ipu is None else node.ipu
            if isinstance(node, nodes.RemoteLoad | nodes.RemoteStore):
                homes.setdefault(node.buffer, ipu)
            elif node.callee is not None:
                visit(node.callee, ipu)

    visit(ir.main_graph, 0)
    found = Counter[int]()
    for buffer in buffers_of(ir):
        row = type_of(buffer._spec)
        found[homes.get(buffer, 0)] += buffer.entries * fixed(row.size) * min(row.dtype.itemsize, 4)
    return found


def program_of(ir: Ir) -> Program:
    lowered = OneReplica(ir).lower()
    return Program(lowered.builder.graph, list(lowered.loads.values()))
