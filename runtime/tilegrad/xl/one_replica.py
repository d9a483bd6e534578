"""Lowers what one replica's IPUs hold and do, for the simulator's estimate."""

from __future__ import annotations

from tilegrad.xl import nodes
from tilegrad.xl.graph import Graph
from tilegrad.xl.ir import Ir
from tilegrad.xl.lowering import Cell, Collective, Lowering, Replicated, buffers_of
from tilegrad.xl.remote import RemoteBuffer
from tilegrad.xl.tensor import type_of
from tilegrad_compiler.core.dtypes import INT32
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, current_interpreter
from tilegrad_compiler.functions.shaping import stack
from tilegrad_compiler.operators.control_flow import Body
from tilegrad_sim.costs.transfers import TRANSFER


class OneReplica(Lowering):
    """Remote buffers stay off the chip, and each stream has one transfer at a time."""

    def __init__(self, ir: Ir) -> None:
        super().__init__(ir)
        self.replicas = self.transfers = 1
        self._tokens: dict[int, Cell] = {}
        self._ipus: dict[RemoteBuffer, int] = {}

    def remote_bytes(self) -> dict[int, int]:
        """By IPU. A buffer is beside the first that uses it."""
        found = dict[int, int]()
        for buffer in buffers_of(self.ir):
            row, ipu = type_of(buffer._spec), self._ipus.get(buffer, 0)
            size = buffer.entries * fixed(row.size) * min(row.dtype.itemsize, 4)
            found[ipu] = found.get(ipu, 0) + size
        return found

    def _open_buffers(self) -> None:
        for ipu in sorted({0, *_ipus_of(self.ir.main_graph)}):
            self._tokens[ipu] = self._lasting("token", Value((), INT32))

    def _changed_by(self, graph: Graph) -> list[Cell]:
        return list(self._tokens.values())

    def _loop(
        self, node: nodes.Repeat, body: Body, carries: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The simulator keeps a loop on one IPU, so one that spans several is unrolled."""
        if not (node.count and _ipus_of(node.graph) - {self.ipu}):
            return super()._loop(node, body, carries)
        passes = []
        for _ in range(node.count):
            new, outputs = body(carries, [])
            carries = list(new)
            passes.append(outputs)
        return carries, [stack(column) for column in zip(*passes, strict=True)]

    def _remote_load(self, node: nodes.RemoteLoad, rows: Replicated) -> Replicated:
        self._ipus.setdefault(node.buffer, self.ipu)
        return self._transfer("Load", rows, type_of(node.buffer._spec))

    def _remote_store(self, node: nodes.RemoteStore, rows: Replicated, new: Replicated) -> None:
        self._ipus.setdefault(node.buffer, self.ipu)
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
