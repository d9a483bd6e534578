"""Lowers a program into one ONNX graph: calls are inlined, and each replica gets its own nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from tilegrad.xl import nodes
from tilegrad.xl.graph import Graph
from tilegrad.xl.ir import Ir
from tilegrad.xl.ops.collectives import REDUCTIONS
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream
from tilegrad.xl.tensor import Constant, Tensor, Variable, type_of
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import fixed, numel
from tilegrad_compiler.core.values import Value, constant, current_interpreter, interpreting, op
from tilegrad_compiler.functions.shaping import cat, stack
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.training.program import NEXT

Replicated = Sequence[Value]
"""A value for each replica."""


@dataclass
class Program:
    """The graph's inputs and outputs by name. Streams have the shape [transfers, replicas, ...]."""

    builder: GraphBuilder = field(default_factory=GraphBuilder)
    variables: dict[Variable, list[str]] = field(default_factory=dict)
    loads: dict[HostToDeviceStream, str] = field(default_factory=dict)
    stores: dict[DeviceToHostStream, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Cell:
    """A tensor's storage, which a by-reference input shares with its caller."""

    values: Replicated


class _Frame(dict[Tensor, _Cell]):
    """The tensors of one execution of a graph."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas

    def cell(self, t: Tensor) -> _Cell:
        return _Cell([t._value] * self.replicas) if isinstance(t, Constant) else self[t._storage]

    def read(self, t: Tensor) -> Replicated:
        return self.cell(t).values

    def write(self, t: Tensor, values: Replicated) -> None:
        self.setdefault(t._storage, _Cell(values)).values = values


def lower(ir: Ir) -> Program:
    program = Program()
    with interpreting(program.builder):
        _Lowering(ir, program).lower_main()
    return program


class _Lowering:
    def __init__(self, ir: Ir, program: Program) -> None:
        self.ir, self.program, self.builder = ir, program, program.builder
        self.replicas, self.transfers = ir.replication_factor, ir.num_host_transfers
        self.sources: dict[HostToDeviceStream, Value] = {}
        self.positions: dict[HostToDeviceStream, _Cell] = {}  # the next slice of each source
        self.stored: dict[DeviceToHostStream, list[Value]] = defaultdict(list)  # runs of slices

    def lower_main(self) -> None:
        frame, initial = _Frame(self.replicas), {}
        for t in self.ir._variables:
            names = [t.id, *(f"{t.id}@{replica}" for replica in range(1, self.replicas))]
            # An input with a name like a state output's would take that name away.
            safe = [name.replace(NEXT, "_next") for name in names]
            initial[t] = [self.builder.input(name, type_of(t.spec)) for name in safe]
            self.program.variables[t] = [str(x.source.name) for x in initial[t]]
            frame.write(t, initial[t])
        for node in self.ir.main_graph._all_nodes():
            nodes.require_writable(node)
        for source in _loaded_by(self.ir.main_graph):
            self._open(source)
        self._run(self.ir.main_graph, frame)
        for t, names in self.program.variables.items():
            for name, old, new in zip(names, initial[t], frame.read(t), strict=True):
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
        self.positions[stream] = _Cell([constant(0, INT64)])
        self.program.loads[stream] = str(source.source.name)

    def _run(self, graph: Graph, frame: _Frame) -> None:
        for node in graph._nodes:
            current_interpreter().origin = node.origin
            for y, values in zip(node.outputs, self._evaluate(node, frame), strict=True):
                frame.write(y, values)

    def _evaluate(self, node: nodes.Node, frame: _Frame) -> Sequence[Replicated]:
        inputs = [frame.read(x) for x in node.inputs]
        match node:
            case nodes.Compute():
                results = [node.function(*(x[r] for x in inputs)) for r in range(self.replicas)]
                return list(zip(*results, strict=True))
            case nodes.AllReduce():
                return [_all_reduce(node, inputs[0])]
            case nodes.HostLoad():
                return [self._load(node.stream)]
            case nodes.HostStore():
                replicas = stack(inputs[0])
                self.stored[node.stream].append(replicas.reshape(1, *replicas.shape))
                return []
            case nodes.Repeat():
                return self._repeat(node, frame)
            case nodes.Call():
                inner = self._call(node, {x: frame.cell(t) for x, t in node.arguments().items()})
                return [inner.read(y) for y in node.fetched]
        raise AssertionError(node)

    def _call(self, node: nodes.Call, arguments: dict[Tensor, _Cell]) -> _Frame:
        frame = _Frame(self.replicas)
        for x, cell in arguments.items():
            frame[x] = cell if x in node.graph._by_ref else _Cell(cell.values)
        self._run(node.graph, frame)
        return frame

    def _repeat(self, node: nodes.Repeat, frame: _Frame) -> Sequence[Replicated]:
        """Carries the graph's outputs, what it writes by reference, and stream positions."""
        arguments = {x: frame.cell(t) for x, t in node.arguments().items()}
        fed_back = {x: _Cell(arguments[x].values) for x in node.graph.inputs[: len(node.fetched)]}
        written = {x: arguments[x] for x in node.graph._written_inputs()}
        positions = [self.positions[stream] for stream in _loaded_by(node.graph)]
        cells = [*fed_back.values(), *dict.fromkeys(written.values()), *positions]
        earlier, self.stored = self.stored, defaultdict(list)

        def body(carries: list[Value], _: object) -> tuple[list[Value], list[Value]]:
            _scatter(carries, cells)
            inner = self._call(node, arguments | fed_back)
            saved = [value for t in node.stacked for value in inner.read(t)]
            for x in written.keys() & fed_back.keys():
                written[x].values = inner.read(x)
            results = [inner.read(y) for y in node.fetched]
            for cell, values in zip(fed_back.values(), results, strict=True):
                cell.values = values
            return _gathered(cells), [*saved, *map(cat, self.stored.values())]

        carries, passes = scan(body, _gathered(cells), length=node.count)
        _scatter(carries, cells)
        tables = iter(passes)
        stacks = [list(islice(tables, self.replicas)) for _ in node.stacked]
        for stream, slices in zip(self.stored, tables, strict=True):
            earlier[stream].append(slices.reshape(numel(slices.shape[:2]), *slices.shape[2:]))
        self.stored = earlier
        return [*(cell.values for cell in fed_back.values()), *stacks]

    def _load(self, stream: HostToDeviceStream) -> Replicated:
        [position] = self.positions[stream].values
        self.positions[stream].values = [op.Mod(position + 1, self.transfers)]
        replicas = _row(self.sources[stream], position)
        return [_row(replicas, r) for r in range(self.replicas)]


def _loaded_by(graph: Graph) -> list[HostToDeviceStream]:
    loads = (node for node in graph._all_nodes() if isinstance(node, nodes.HostLoad))
    return list(dict.fromkeys(node.stream for node in loads))


def _gathered(cells: Sequence[_Cell]) -> list[Value]:
    return [value for cell in cells for value in cell.values]


def _scatter(values: Sequence[Value], cells: Sequence[_Cell]) -> None:
    rest = iter(values)
    for cell in cells:
        cell.values = [next(rest) for _ in cell.values]


def _row(x: Value, index: Value | int) -> Value:
    if x.shape[0] == 1:
        return x.reshape(*x.shape[1:])
    return op.Gather(x, index if isinstance(index, Value) else constant(index, INT64), axis=0)


def _all_reduce(node: nodes.AllReduce, values: Replicated) -> Replicated:
    assignment = node.group.assignment[: len(values)] if node.group else [0] * len(values)
    groups: dict[int, list[Value]] = defaultdict(list)
    for group, value in zip(assignment, values, strict=True):
        groups[group].append(value)
    reduced = {group: REDUCTIONS[node.reduction](members) for group, members in groups.items()}
    return [reduced[group] for group in assignment]


def _as_buffer(slices: Value, size: int) -> Value:
    """A zeroed buffer of `size` slices after these were written to it, wrapping around."""
    count = fixed(slices.shape[0])
    if count <= size:
        rest = (0,) * (slices.ndim - 1)
        return pad(slices, (0, *rest), (size - count, *rest))
    lap = count - count % size
    return cat([narrow(slices, 0, lap, count), narrow(slices, 0, count - size, lap)])
