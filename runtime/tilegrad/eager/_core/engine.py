"""The backward pass over the autograd graph. It loops, so a graph may be of any depth."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext

from tilegrad.eager._core.context import Switch, anomaly, grad_enabled, timer
from tilegrad.eager._core.nodes import Edge, Gradients, Node, accumulate, hooked
from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.errors import Error


def run_backward(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: Collection[Edge] | None,
    accumulating: bool,
    retain_graph: bool,
    create_graph: bool,
) -> dict[Edge, Tensor]:
    """Finds the gradients at `targets`, or else at all leaves, running only what leads there."""
    nodes = _oldest_first(edge[0] for edge, _ in seeds)
    running, wanted = _on_the_way(nodes, targets, accumulating)
    waiting: dict[Node, list[Tensor | None]] = {}
    found: dict[Edge, Tensor] = {}

    def add(edge: Edge, g: Tensor) -> None:
        node, output = edge
        totals = waiting.setdefault(node, [None] * node._output_count)
        totals[output] = g if (total := totals[output]) is None else total + g

    with Switch(grad_enabled, create_graph):
        for edge, seed in seeds:
            add(edge, seed)
        while nodes:
            node = nodes.pop()
            if node not in wanted or (gradients := waiting.pop(node, None)) is None:
                continue
            for output, g in enumerate(gradients):
                if g is not None:
                    gradients[output] = g = _finished(node, output, g)
                    if targets is not None and (node, output) in targets:
                        found[node, output] = g
            if node in running:
                needed = [edge is not None and edge[0] in wanted for edge in node._edges]
                results = _watched(node, gradients, needed)
                if not retain_graph:
                    node._release()
                for following, g, is_needed in zip(node._edges, results, needed, strict=True):
                    if following and is_needed and g is not None:
                        add(following, g)
    return found


def _oldest_first(roots: Iterable[Node]) -> list[Node]:
    seen = set(roots)
    unvisited = list(seen)
    while unvisited:
        for edge in unvisited.pop()._edges:
            if edge and edge[0] not in seen:
                seen.add(edge[0])
                unvisited.append(edge[0])
    return sorted(seen, key=lambda node: node._number)


def _on_the_way(
    nodes: Sequence[Node], targets: Collection[Edge] | None, accumulating: bool
) -> tuple[set[Node], set[Node]]:
    """The nodes to run, and those whose gradients are wanted."""
    if targets is None:
        return (everything := set(nodes)), everything
    wanted = {node for node, _ in targets}
    running = {node for node in wanted if accumulating and not node._edges}
    for node in nodes:
        if any(edge and edge[0] in wanted for edge in node._edges):
            running.add(node)
            wanted.add(node)
    return running, wanted


def _finished(node: Node, output: int, g: Tensor) -> Tensor:
    """Shows a tensor's whole gradient to its hooks."""
    hooks = node._hooks_of(output)
    for hook in list(hooks.values()) if hooks else ():
        if (new := hooked(g, hook(g))) is not None:
            g = new
    retaining = node._retaining and node._retaining.get(output)
    if retaining and (tensor := retaining()) is not None:
        accumulate(tensor, g)
    return g


def _watched(node: Node, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
    """Runs a node under the profiler and anomaly detection."""
    (detecting, check_nan), timed = anomaly.get(), timer.get()
    if not (detecting or timed):
        return node._run(gradients, needed)
    try:
        with timed(node.name()) if timed else nullcontext():
            results = node._run(gradients, needed)
        for i, g in enumerate(results if detecting and check_nan else ()):
            if g is not None and g.isnan().any():
                raise Error(f"Function '{node.name()}' returned nan values in its {i}th output.")
    except Exception:
        if detecting:
            stack = node._forward_stack or "unknown, as it ran outside detect_anomaly."
            warnings.warn(
                f"Error detected in {node.name()}. Its forward call:\n{stack}", stacklevel=2
            )
        raise
    return results
