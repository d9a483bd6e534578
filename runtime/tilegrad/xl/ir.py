"""A whole program."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tilegrad.xl import signatures
from tilegrad.xl.errors import check
from tilegrad.xl.graph import Graph, Names
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Variable, graph_output


class _Popart:
    """Takes the settings of PopXL's own compiler, which have no effect."""

    def __init__(self) -> None:
        self._options = SimpleNamespace(engineOptions={}, convolutionOptions={}, gclOptions={})

    def getSessionOptions(self) -> SimpleNamespace:
        return self._options


class Ir:
    """A program: its `main_graph`, its `replication_factor` and its `num_host_transfers`."""

    def __init__(self, replication: int = 1) -> None:
        self.replication_factor = replication
        self.num_host_transfers = 1
        self.main_graph = Graph(self, "main")
        self._variables: list[Variable] = []
        self._pb_ir, self._proportions = _Popart(), dict[int, float]()
        self._graph_names = Names()
        self._graph_names.claim("main")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("replication_factor", "num_host_transfers"):
            whole = hasattr(value, "__index__")
            check(whole and value >= 1, f"{name} must be a positive integer, not {value!r}.")
            value = int(value)
        super().__setattr__(name, value)

    def create_empty_graph(self, name: str | None = None) -> Graph:
        """A graph to fill inside `with graph:`, with `graph_input` and `graph_output`."""
        return Graph(self, self._graph_names.claim(name or "graph"))

    def create_graph(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
        """Runs `fn` once in a new graph. Tensors and specs among the arguments become inputs."""
        call = signatures.bind(getattr(fn, "build", fn), args, kwargs)  # a module's are `build`'s
        owner = getattr(fn, "__self__", None)
        name = getattr(fn, "__name__", None) if owner is None else type(owner).__name__
        with self.create_empty_graph(name) as graph:
            signatures.replace_tensors(call, signatures.as_input)
            for y in signatures.returned_tensors(fn(*call.args, **call.kwargs)):
                graph_output(y)
        return graph

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of replicas for an all-reduce. By default they are as large as can be."""
        replicas = self.replication_factor
        size = replicas // max(stride, 1) if group_size is None else group_size
        check(
            stride >= 1 and size >= 1 and replicas % (stride * size) == 0,
            f"Groups of {size} with a stride of {stride} do not divide {replicas} replicas.",
        )
        return ReplicaGrouping(stride, size, replicas // size)
