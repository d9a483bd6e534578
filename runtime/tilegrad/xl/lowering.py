"""Lowers a program into one ONNX graph: calls are inlined, and each replica gets its own nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tilegrad.xl import nodes
from tilegrad.xl.graph import Graph
from tilegrad.xl.ir import Ir
from tilegrad.xl.ops.collectives import REDUCTIONS
from tilegrad.xl.remote import RemoteBuffer
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream
from tilegrad.xl.tensor import Constant, Tensor, Variable, type_of
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import fixed, numel
from tilegrad_compiler.core.values import (
    Origin,
    Value,
    constant,
    current_interpreter,
    interpreting,
    op,
)
from tilegrad_compiler.functions.scattering import index_copy
from tilegrad_compiler.functions.shaping import cat, stack
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import GraphValue
from tilegrad_compiler.operators.control_flow import Body, scan
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.training.program import NEXT

Replicated = Sequence[Value]
"""A value for each replica."""
Collective = nodes.AllReduce | nodes.AllGather | nodes.Shard


@dataclass
class Program:
    """The graph's inputs and outputs by name. Streams have the shape [transfers, replicas, ...]."""

    builder: GraphBuilder = field(default_factory=GraphBuilder)
    variables: dict[Variable, list[str]] = field(default_factory=dict)
    buffers: dict[RemoteBuffer, list[str]] = field(default_factory=dict)
    loads: dict[HostToDeviceStream, str] = field(default_factory=dict)
    stores: dict[DeviceToHostStream, str] = field(default_factory=dict)


@dataclass(eq=False)
class Cell:
    """A tensor's storage, which a by-reference input shares with its caller."""

    values: Replicated


class Frame(dict[Tensor, Cell]):
    """The tensors of one execution of a graph."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas

    def cell(self, t: Tensor) -> Cell:
        return Cell([t._value] * self.replicas) if isinstance(t, Constant) else self[t._storage]

    def read(self, t: Tensor) -> Replicated:
        return self.cell(t).values

    def write(self, t: Tensor, values: Replicated) -> None:
        self.setdefault(t._storage, Cell(values)).values = values


class Lowering:
    def __init__(self, ir: Ir) -> None:
        self.ir, self.program = ir, Program()
        self.builder, self.ipu, self.stage = self.program.builder, 0, 0
        self.replicas, self.transfers = ir.replication_factor, ir.num_host_transfers
        self.lasting: dict[Cell, list[GraphValue]] = {}  # from run to run, with its first values
        self.tables: dict[RemoteBuffer, Cell] = {}
        self.sources: dict[HostToDeviceStream, Value] = {}
        self.positions: dict[HostToDeviceStream, Cell] = {}  # the next slice of each source
        self.stored: dict[DeviceToHostStream, list[Value]] = defaultdict(list)  # runs of slices

    def lower(self) -> Program:
        with interpreting(self.builder):
            self._lower_main()
        return self.program

    def _lasting(self, name: str, like: Value) -> Cell:
        # An input with a name like a state output's would take that name away.
        name = name.replace(NEXT, "_next")
        names = [name, *(f"{name}@{replica}" for replica in range(1, self.replicas))]
        first = [self.builder.input(name, like) for name in names]
        self.lasting[cell := Cell(first)] = first
        return cell

    def _names(self, cell: Cell) -> list[str]:
        return [str(x.source.name) for x in self.lasting[cell]]

    def _open_buffers(self) -> None:
        for buffer in buffers_of(self.ir):
            row = type_of(buffer._spec)
            cell = self._lasting(buffer._name, Value((buffer.entries, *row.shape), row.dtype))
            self.tables[buffer], self.program.buffers[buffer] = cell, self._names(cell)

    def _lower_main(self) -> None:
        frame = Frame(self.replicas)
        for t in (t for t in self.ir._variables if not t._home):
            frame[t] = self._lasting(t.id, type_of(t.spec))
            self.program.variables[t] = self._names(frame[t])
        self._open_buffers()
        for node in self.ir.main_graph._all_nodes():
            nodes.require_writable(node)
        for source in _loaded_by(self.ir.main_graph):
            self._open(source)
        self._run(self.ir.main_graph, frame)
        for cell, first in self.lasting.items():
            for name, old, new in zip(self._names(cell), first, cell.values, strict=True):
                if new is not old:
                    self.builder.output(name + NEXT, new)
        for stream, runs in self.stored.items():
            buffer = _as_buffer(cat(runs), self.transfers)
            self.program.stores[stream] = self.builder.output(f"{stream.tensor_id}.out", buffer)
        if not self.builder.graph.outputs:  # onnxruntime loads no empty graph
            self.builder.output("nothing", constant(0, INT64))

    def _open(self, stream: HostToDeviceStream) -> None:
        like = type_of(stream.spec)
        like = Value((self.transfers, self.replicas, *like.shape), like.dtype)
        self.sources[stream] = source = self.builder.input(f"{stream.tensor_id}.in", like)
        self.positions[stream] = Cell([constant(0, INT64)])
        self.program.loads[stream] = str(source.source.name)

    def _run(self, graph: Graph, frame: Frame) -> None:
        callers = self.ipu, self.stage
        for node in graph._nodes:
            self.ipu = callers[0] if node.ipu is None else node.ipu
            self.stage = callers[1] if node.stage is None else node.stage
            current_interpreter().origin = self._origin(node)
            for y, values in zip(node.outputs, self._evaluate(node, frame), strict=True):
                frame.write(y, values)
        self.ipu, self.stage = callers

    def _origin(self, node: nodes.Node) -> Origin:
        return node.origin

    def _evaluate(self, node: nodes.Node, frame: Frame) -> Sequence[Replicated]:
        inputs = [frame.read(x) for x in node.inputs]
        match node:
            case nodes.Compute():
                results = [node.function(*(x[r] for x in inputs)) for r in range(self.replicas)]
                return list(zip(*results, strict=True))
            case nodes.AllReduce() if "forward" not in node.passes:
                return inputs
            case nodes.AllReduce() | nodes.AllGather() | nodes.Shard():
                return [self._collective(node, inputs[0])]
            case nodes.RemoteLoad():
                return [self._remote_load(node, *inputs)]
            case nodes.RemoteStore():
                self._remote_store(node, *inputs)
                return []
            case nodes.Anew():
                return [self._anew(node, *inputs)]
            case nodes.HostLoad():
                return [self._load(node.stream)]
            case nodes.HostStore():
                replicas = stack(inputs[0])
                self.stored[node.stream].append(replicas.reshape(1, *replicas.shape))
                return []
            case nodes.Block():
                self._block(node, frame)
                return []
            case nodes.Repeat():
                return self._repeat(node, frame)
            case nodes.Call():
                inner = self._call(node, {x: frame.cell(t) for x, t in node.arguments().items()})
                return [inner.read(y) for y in node.fetched]
        raise AssertionError(node)

    def _call(self, node: nodes.Call, arguments: dict[Tensor, Cell]) -> Frame:
        frame = Frame(self.replicas)
        for x, cell in arguments.items():
            frame[x] = cell if x in node.graph._by_ref else Cell(cell.values)
        self._run(node.graph, frame)
        return frame

    def _repeat(self, node: nodes.Repeat, frame: Frame) -> Sequence[Replicated]:
        """Carries the graph's outputs, and what it writes outside itself."""
        arguments = {x: frame.cell(t) for x, t in node.arguments().items()}
        fed_back = {x: Cell(arguments[x].values) for x in node.graph.inputs[: len(node.fetched)]}
        written = {x: arguments[x] for x in node.graph._written_inputs()}

        def one_pass() -> list[Value]:
            inner = self._call(node, arguments | fed_back)
            saved = [value for t in node.stacked for value in inner.read(t)]
            for x in written.keys() & fed_back.keys():
                written[x].values = inner.read(x)
            results = [inner.read(y) for y in node.fetched]
            for cell, values in zip(fed_back.values(), results, strict=True):
                cell.values = values
            return saved

        cells = [*fed_back.values(), *dict.fromkeys(written.values())]
        tables = iter(self._passes(node.graph, node.count, cells, one_pass))
        stacks = [list(islice(tables, self.replicas)) for _ in node.stacked]
        return [*(cell.values for cell in fed_back.values()), *stacks]

    def _block(self, node: nodes.Block, frame: Frame) -> None:
        """The last pass is outside the loop, so that what follows can read any of its tensors."""

        def one_pass() -> list[Value]:
            inner = Frame(self.replicas)
            inner.update(frame)
            self._run(node.graph, inner)
            return []

        if node.count > 1:
            cells = dict.fromkeys(frame[t] for t in node.writes() if t in frame)
            self._passes(node.graph, node.count - 1, list(cells), one_pass)
        self._run(node.graph, frame)

    def _passes(
        self, graph: Graph, count: int, cells: list[Cell], one_pass: Callable[[], list[Value]]
    ) -> list[Value]:
        """Carries the cells, buffers and stream positions. Stacks what each pass gives."""
        positions = [self.positions[stream] for stream in _loaded_by(graph)]
        cells, earlier = [*cells, *positions, *self._changed_by(graph)], self.stored

        def body(carries: list[Value], _: object) -> tuple[list[Value], list[Value]]:
            _scatter(carries, cells)
            self.stored = defaultdict(list)
            saved = one_pass()
            return _gathered(cells), [*map(cat, self.stored.values()), *saved]

        carries, tables = self._loop(graph, count, body, _gathered(cells))
        _scatter(carries, cells)
        for stream, slices in zip(self.stored, tables, strict=False):
            earlier[stream].append(slices.reshape(numel(slices.shape[:2]), *slices.shape[2:]))
        stacks, self.stored = tables[len(self.stored) :], earlier
        return stacks

    def _loop(
        self, graph: Graph, count: int, body: Body, carries: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        return scan(body, carries, length=count)

    def _changed_by(self, graph: Graph) -> list[Cell]:
        stores = (node for node in graph._all_nodes() if isinstance(node, nodes.RemoteStore))
        return list(dict.fromkeys(self.tables[node.buffer] for node in stores))

    def _remote_load(self, node: nodes.RemoteLoad, rows: Replicated) -> Replicated:
        pairs = zip(self.tables[node.buffer].values, rows, strict=True)
        return [op.Gather(table, _index(row, table), axis=0) for table, row in pairs]

    def _remote_store(self, node: nodes.RemoteStore, rows: Replicated, new: Replicated) -> None:
        cell = self.tables[node.buffer]
        cell.values = [
            index_copy(table, 0, _index(row, table).reshape(1), x.reshape(1, *x.shape))
            for table, row, x in zip(cell.values, rows, new, strict=True)
        ]

    def _anew(self, node: nodes.Anew, values: Replicated, others: Replicated) -> Replicated:
        return list(map(op.After, values, others))

    def _collective(self, node: Collective, values: Replicated) -> Replicated:
        group = node.group or ReplicaGrouping(1, self.replicas, 1)
        shape, joined, results = node.outputs[0].shape, dict[int, Value](), []
        join = stack if isinstance(node, nodes.AllGather) else REDUCTIONS.get(node.reduction or "")
        for replica, x in enumerate(values):
            members = group._members(replica)
            if join:
                x = joined[members[0]] = joined.get(members[0]) or join(
                    [values[r] for r in members]
                )
            if isinstance(node, nodes.Shard):
                x = _row(x.reshape(len(members), *shape), members.index(replica))
            results.append(x.reshape(*shape))
        return results

    def _load(self, stream: HostToDeviceStream) -> Replicated:
        [position] = self.positions[stream].values
        self.positions[stream].values = [op.Mod(position + 1, self.transfers)]
        replicas = _row(self.sources[stream], position)
        return [_row(replicas, r) for r in range(self.replicas)]


def buffers_of(ir: Ir) -> list[RemoteBuffer]:
    kinds = nodes.RemoteLoad | nodes.RemoteStore
    used = [node.buffer for node in ir.main_graph._all_nodes() if isinstance(node, kinds)]
    return list(dict.fromkeys([*used, *(t._home[0] for t in ir._variables if t._home)]))


def _loaded_by(graph: Graph) -> list[HostToDeviceStream]:
    loads = (node for node in graph._all_nodes() if isinstance(node, nodes.HostLoad))
    return list(dict.fromkeys(node.stream for node in loads))


def _gathered(cells: Sequence[Cell]) -> list[Value]:
    return [value for cell in cells for value in cell.values]


def _scatter(values: Sequence[Value], cells: Sequence[Cell]) -> None:
    rest = iter(values)
    for cell in cells:
        cell.values = [next(rest) for _ in cell.values]


def _row(x: Value, index: Value | int) -> Value:
    if x.shape[0] == 1:
        return x.reshape(*x.shape[1:])
    return op.Gather(x, index if isinstance(index, Value) else constant(index, INT64), axis=0)


def _index(row: Value, table: Value) -> Value:
    return without_wraparound(row.cast(INT64).reshape(), table.shape[0])


def _as_buffer(slices: Value, size: int) -> Value:
    """A zeroed buffer of `size` slices after these were written to it, wrapping around."""
    count = fixed(slices.shape[0])
    if count <= size:
        rest = (0,) * (slices.ndim - 1)
        return pad(slices, (0, *rest), (size - count, *rest))
    lap = count - count % size
    return cat([narrow(slices, 0, lap, count), narrow(slices, 0, count - size, lap)])
