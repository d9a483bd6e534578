"""Graphs, and which of them is being recorded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tilegrad_compiler.errors import InvalidValueError

if TYPE_CHECKING:
    from tilegrad.xl.ir import Ir
    from tilegrad.xl.nodes import Node
    from tilegrad.xl.tensor import Tensor

_open: ContextVar[tuple[Graph, ...]] = ContextVar("graphs", default=())


class Names:
    """Hands out names, with a suffix where one is taken."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._clashes[wanted] += 1
            name = f"{wanted}_{self._clashes[wanted]}"
        self._taken.add(name)
        return name


class Graph:
    """A list of operations, which run in the order of their creation."""

    def __init__(self, ir: Ir, name: str) -> None:
        self.ir, self.name = ir, name
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._saved: set[int] = set()  # positions of the outputs that only a gradient graph wants
        self._by_ref: set[Tensor] = set()
        self._nodes: list[Node] = []
        self._names = Names()
        self._scopes: list[str] = []
        self._has_own_gradient = False
        self._ipu: int | None = None  # of the next operations, unless it is the caller's
        self._stage: int | None = None  # likewise, in a pipeline

    def __repr__(self) -> str:
        return f"Graph({self.name})"

    def __contains__(self, tensor: object) -> bool:
        return getattr(tensor, "_graph", None) is self

    def __enter__(self) -> Graph:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _open.set(_open.get()[:-1])

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """What a call must give, in order."""
        return tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """What a call gives, in order. Differentiation may append to them."""
        return tuple(self._outputs)

    def _results(self) -> list[Tensor]:
        """The outputs that the graph has for its own sake."""
        return [y for position, y in enumerate(self._outputs) if position not in self._saved]

    def _save(self, tensor: Tensor) -> None:
        self._saved.add(len(self._outputs))
        self._outputs.append(tensor)

    def _written_inputs(self) -> list[Tensor]:
        """The inputs through which the graph changes its caller's tensors."""
        written = {t._storage for node in self._nodes for t in node.writes()}
        return [x for x in self._inputs if x in self._by_ref and x in written]

    def _all_nodes(self) -> Iterator[Node]:
        """The nodes of this graph and of all that it calls, each once."""
        graphs = [self]
        for graph in graphs:
            for node in graph._nodes:
                yield node
                if node.callee is not None and node.callee not in graphs:
                    graphs.append(node.callee)


def gcg() -> Graph:
    """The current graph."""
    if not (graphs := _open.get()):
        raise InvalidValueError("No graph is current. Put this code inside `with ir.main_graph:`.")
    return graphs[-1]


def gir() -> Ir:
    """The program of the current graph."""
    return gcg().ir


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Puts `name/` before the names of the current graph's new tensors."""
    scopes = gcg()._scopes
    scopes.append(name)
    try:
        yield
    finally:
        scopes.pop()


@contextmanager
def in_sequence(mode: object = True) -> Iterator[None]:
    """Asks for creation order, which every graph has here."""
    yield


@contextmanager
def ipu(index: int) -> Iterator[int]:
    """Puts the current graph's new operations, and the graphs that they call, on this IPU."""
    graph = gcg()
    outer, graph._ipu = graph._ipu, int(index)
    try:
        yield index
    finally:
        graph._ipu = outer


@contextmanager
def io_tiles() -> Iterator[None]:
    """Has no effect: estimates overlap no transfer with compute."""
    yield
