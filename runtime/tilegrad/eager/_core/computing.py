"""The eager mode, in which operators compute at once. `recording` has the other one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegrad.eager._core.context import grad_enabled, tracing
from tilegrad.eager._core.engine import run_backward
from tilegrad.eager._core.nodes import Edge, Gradients, Hooks
from tilegrad.eager._core.strides import as_view
from tilegrad.eager._core.tape import Tape, array_of, node_type, watches_of, with_own_storage
from tilegrad.eager._core.tensor import Tensor, Writes, over
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Array, Inputs, interpreting
from tilegrad_compiler.errors import Error

if TYPE_CHECKING:
    from tilegrad.eager.autograd.function import FunctionCtx

Body = Callable[..., Inputs]
"""Takes the tensors' values and, while tracing, what to make of a free size."""


class Mode:
    """All that depends on whether tensors hold elements or stand for the values of a graph."""

    def local(self, x: Tensor) -> Tensor:
        """The tensor that takes the place of `x` here."""
        if x._alias is not None:
            raise Error("A tensor from an earlier trace was used. Don't keep tensors of `forward`.")
        return x

    def literal(self, array: NDArray) -> Tensor:
        return over(array)

    def elements(self, x: Tensor) -> NDArray:
        return self.local(x)._array

    def item(self, x: Tensor) -> Any:
        return self.elements(x).item()

    def viewed_or_copied(self, x: Tensor, y: Tensor) -> Tensor:
        """Gives `y`, which shares the storage of `x` only if the layout of that allows it."""
        return y

    def compute(self, label: str, body: Body, tensors: Sequence[Tensor]) -> Gradients:
        inputs = [Array(self.local(x)._array) for x in tensors]
        with interpreting(tape := Tape()):
            outputs = body(inputs)
        results = with_own_storage(outputs, tensors)
        if edges := edges_of(tensors):
            watches = watches_of([*tensors, *results])
            node_type(label)(edges, inputs, tape.steps, outputs, watches).adopt(results)
        return results

    def view(self, label: str, body: Body, x: Tensor) -> Sequence[Tensor]:
        inputs = [Array(x._array)]
        with interpreting(tape := Tape()):
            outputs = body(inputs)
        results = views_of(x, body, outputs)
        if edges := edges_of([x]):
            node_type(label)(edges, inputs, tape.steps, outputs, ()).adopt(results)
        return results

    def select(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        """The view at an index that is a scalar tensor."""
        return x.select(dim, index.item())

    def detach(self, x: Tensor) -> Tensor:
        return x._twin(Tensor)

    def snapshot(self, x: Tensor) -> Tensor:
        """A tensor with the history of `x`, whose elements a write to `x` leaves alone."""
        copy: Tensor = over(np.array(x._array))
        copy._node, copy._output = x._edge() or (None, 0)
        return copy

    def store(self, x: Tensor, new: Tensor) -> None:
        x._array[...] = new._array

    def replace_data(self, x: Tensor, new: Tensor) -> None:
        x._array, x._writes, x._viewed = new._array, Writes(), None

    def flag_changed(self, x: Tensor) -> None:
        """`x` has started or stopped needing a gradient."""

    def gradient_of(self, x: Tensor) -> Tensor | None:
        return x._grad

    def set_gradient(self, x: Tensor, gradient: Tensor | None) -> None:
        x._grad = gradient

    def keeps_gradient(self, x: Tensor) -> None:
        """Backward passes are to fill its `grad`."""

    def hooks_of(self, x: Tensor) -> Hooks:
        if (node := x.grad_fn) is not None:
            node._tensor_hooks = node._tensor_hooks or {}
            x._backward_hooks = node._tensor_hooks.setdefault(x._output, {})
        elif x._backward_hooks is None:
            x._backward_hooks = {}
        return x._backward_hooks

    def start_function(self, inputs: Sequence[Tensor]) -> Any:
        """Called before a custom function runs. `finish_function` gets the result."""

    def finish_function(self, ctx: FunctionCtx, started: Any, outputs: dict[int, Tensor]) -> None:
        """Called once the `outputs` of a custom function have `ctx` as their history."""

    def truth(self, x: Tensor) -> bool:
        return bool(self.elements(x).item())

    def expect(self, condition: Tensor, complaint: str) -> None:
        if not self.elements(condition).all():
            raise Error(complaint)

    def note_strides(self) -> None:
        """An operator depends on how its operand lies in memory."""

    def gradients(
        self,
        seeds: Sequence[tuple[Tensor, Tensor]],
        inputs: Sequence[Tensor] | None,
        accumulating: bool,
        retain_graph: bool,
        create_graph: bool,
    ) -> Gradients:
        edges = [_edge(x) for x in inputs or ()]
        roots = [(_edge(self.local(y)), g) for y, g in seeds]
        targets = None if inputs is None else set(edges)
        found = run_backward(roots, targets, accumulating, retain_graph, create_graph)
        return [found.get(edge) for edge in edges]


def _edge(x: Tensor) -> Edge:
    edge = x._edge()
    assert edge
    return edge


def edges_of(tensors: Sequence[Tensor]) -> list[Edge | None]:
    """The edges of a node with these inputs, or none if no node is needed."""
    edges = [x._edge() for x in tensors] if grad_enabled.get() else []
    return edges if any(edges) else []


def views_of(x: Tensor, body: Body, outputs: Inputs) -> list[Tensor]:
    """What `body` made of the array of `x`, as tensors on its storage."""

    def pick(i: int, whole: NDArray) -> NDArray:
        with interpreting(Tape()):
            return array_of(body([Array(whole)])[i])

    return [over(as_view(array_of(y), x._array, partial(pick, i))) for i, y in enumerate(outputs)]


_EAGER = Mode()


def mode() -> Mode:
    return tracing.get() or _EAGER
