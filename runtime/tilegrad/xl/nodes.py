"""What a graph is made of, and how an operation is recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from tilegrad.xl.errors import check
from tilegrad.xl.graph import Graph, gcg
from tilegrad.xl.remote import RemoteBuffer
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream
from tilegrad.xl.tensor import (
    Constant,
    Tensor,
    TensorSpec,
    Variable,
    require_current,
    spec_of,
    type_of,
)
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.core.routines import Routine, Tracer
from tilegrad_compiler.core.values import (
    Interpreter,
    Origin,
    Value,
    interpreting,
)

Function = Callable[..., Sequence[Value]]
Operation = TypeVar("Operation", bound=Callable[..., Tensor])


@dataclass(eq=False)
class Node:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    origin: Origin = field(init=False, default_factory=lambda: current_origin({}))
    ipu: int | None = field(init=False, default_factory=lambda: gcg()._ipu)
    stage: int | None = field(init=False, default_factory=lambda: gcg()._stage)

    def __str__(self) -> str:
        results = ", ".join(f"{y.name}: {y.spec}" for y in self.outputs)
        call = f"{self.name}({', '.join(x.name for x in self.inputs)})"
        return f"{results} = {call}" if results else call

    @property
    def callee(self) -> Graph | None:
        return None

    def writes(self) -> list[Tensor]:
        """The tensors that this changes in place."""
        return [y._storage for y in self.outputs if y._storage is not y]


@dataclass(eq=False)
class Compute(Node):
    """A pure function of the compiler's operators."""

    function: Function

    def __getstate__(self) -> dict[str, Any]:
        """A closure cannot be pickled, but the steps that it takes can."""
        inputs = [type_of(x.spec) for x in self.inputs]
        with interpreting(Interpreter()), interpreting(tracer := Tracer()):
            tracer.origin = self.origin
            routine = Routine(inputs, tracer.steps, self.function(*inputs))
        return {**vars(self), "function": partial(_replay, routine)}


def _replay(routine: Routine, *inputs: Value) -> Sequence[Value]:
    return routine(*inputs, *routine.captured)


@dataclass(eq=False)
class AllReduce(Node):
    reduction: str
    group: ReplicaGrouping | None
    passes: tuple[str, ...] = ("forward", "backward")
    """Those in which it reduces. In another it changes nothing."""


@dataclass(eq=False)
class AllGather(Node):
    group: ReplicaGrouping


@dataclass(eq=False)
class Shard(Node):
    """Each replica keeps its part, of the group's reduction if there is one."""

    reduction: str | None
    group: ReplicaGrouping


@dataclass(eq=False)
class RemoteLoad(Node):
    """Its input is the row."""

    buffer: RemoteBuffer


@dataclass(eq=False)
class RemoteStore(Node):
    """Its inputs are the row and the value."""

    buffer: RemoteBuffer


@dataclass(eq=False)
class Anew(Node):
    """Its first input, for what is to be computed again once the second is there."""


@dataclass(eq=False)
class HostLoad(Node):
    stream: HostToDeviceStream


@dataclass(eq=False)
class HostStore(Node):
    stream: DeviceToHostStream


@dataclass(eq=False)
class Call(Node):
    """`inputs` go with the callee's inputs, and `outputs` with its tensors `fetched`."""

    graph: Graph
    caller: Graph
    fetched: list[Tensor] = field(default_factory=list)

    @property
    def callee(self) -> Graph:
        return self.graph

    def arguments(self) -> dict[Tensor, Tensor]:
        """The caller's tensor for each of the callee's inputs."""
        check(
            len(self.inputs) == len(self.graph._inputs),
            f"Not enough inputs: {self.graph} gained some after it was called at {self.origin}.",
        )
        return dict(zip(self.graph._inputs, self.inputs, strict=True))

    def writes(self) -> list[Tensor]:
        arguments = self.arguments()
        return [arguments[x] for x in self.graph._written_inputs()]

    def fetch(self, inner: Tensor) -> Tensor:
        """Adds an output that has the value of one of the callee's tensors."""
        self.fetched.append(inner)
        self.outputs.append(Tensor(self.caller, inner.spec, inner.name))
        return self.outputs[-1]

    def outer(self, inner: Tensor) -> Tensor:
        """The caller's tensor for one of the callee's."""
        if inner in (arguments := self.arguments()):
            return arguments[inner]
        if inner in self.fetched:
            return self.outputs[self.fetched.index(inner)]
        return self.fetch(inner)


@dataclass(eq=False)
class Repeat(Call):
    """`fetched` are fed back. After their outputs come those of `stacked`, with a row a pass."""

    count: int = field(kw_only=True)
    stacked: list[Tensor] = field(default_factory=list, kw_only=True)

    def outer(self, inner: Tensor) -> Tensor:
        """All the values that one of the body's tensors has: one, or else a row for each pass."""
        if inner in self.graph._inputs[len(self.fetched) :]:
            return self.arguments()[inner]
        if inner not in self.stacked:
            self.stacked.append(inner)
            spec = TensorSpec((self.count, *inner.shape), inner.dtype)
            self.outputs.append(Tensor(self.caller, spec, f"{inner.name}_stack"))
        return self.outputs[len(self.fetched) + self.stacked.index(inner)]


@dataclass(eq=False)
class Block(Node):
    """Runs `count` times the nodes in `graph`, whose tensors are those of the graph around it."""

    graph: Graph
    count: int
    is_pipelined: bool

    @property
    def callee(self) -> Graph:
        return self.graph

    def writes(self) -> list[Tensor]:
        return [t for node in self.graph._nodes for t in node.writes()]


def enclose(start: int, count: int, is_pipelined: bool) -> None:
    """Makes a block of the current graph's nodes from this position on."""
    check(count >= 1, f"The operations must run at least once, not {count} times.")
    outer, name = gcg(), "pipeline" if is_pipelined else "repeat"
    inner = outer.ir.create_empty_graph(f"{outer.name}_{name}")
    inner._nodes = outer._nodes[start:]
    block = Block(f"{name}[{inner.name}, {count}]", [], [], inner, int(count), is_pipelined)
    outer._nodes[start:] = [block]


def record(node: Node) -> None:
    require_writable(node)
    for t in node.inputs:
        is_remote = isinstance(t, Variable) and t._home
        check(not is_remote, f"{t} is in a remote buffer. Use what `ops.remote_load` gives.")
    gcg()._nodes.append(node)


def require_writable(node: Node) -> None:
    for t in node.writes():
        check(
            not isinstance(t, Constant),
            f"{node.name} would change {t} in place, but constants are immutable. Use a variable.",
        )


def compute_all(
    name: str, function: Function, *inputs: Tensor, updates: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Records a function of `op`. Its first results are written to `updates`, in place."""
    require_current(*inputs)
    with interpreting(Tracer()):
        specs = [spec_of(y) for y in function(*(type_of(x.spec) for x in inputs))]
    outputs = []
    for position, spec in enumerate(specs):
        target = updates[position] if position < len(updates) else None
        if target is not None:
            check(spec == target.spec, f"{name} cannot write {spec} into {target} in place.")
        shards = (x.meta_shape for x in inputs if x.meta_shape and x.shape == spec.shape)
        spec = TensorSpec(spec.shape, spec.dtype, next(shards, ()))
        outputs.append(Tensor(gcg(), spec, f"{name}_out", target))
    record(Compute(name, list(inputs), outputs, function))
    return outputs


def compute(name: str, function: Callable[..., Value], *inputs: Tensor) -> Tensor:
    return compute_all(name, lambda *values: [function(*values)], *inputs)[0]


def update(name: str, function: Callable[..., Value], target: Tensor, *others: Tensor) -> Tensor:
    """Replaces the value of `target` with `function(target, *others)`."""
    return compute_all(name, lambda *xs: [function(*xs)], target, *others, updates=[target])[0]


def named(operation: Operation, name: str, doc: str) -> Operation:
    """For a member of `ops` that a table makes, so that `help` and `pickle` know it."""
    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = doc
    return operation
