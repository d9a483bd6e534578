"""Device iterations of a whole graph."""

from __future__ import annotations

from tilegrad.xl.graph import Graph
from tilegrad.xl.nodes import enclose


def repeat_graph(graph: Graph, repeat_count: int) -> None:
    """Changes the graph, which may be the main one, to run its operations so far in a loop."""
    with graph:
        enclose(0, repeat_count, is_pipelined=False)
