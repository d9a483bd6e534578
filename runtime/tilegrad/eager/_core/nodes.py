"""The nodes of the autograd graph, which users meet as `grad_fn`."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tilegrad.eager._core.context import anomaly, grad_enabled, tracing
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error

if TYPE_CHECKING:
    from weakref import ref

    from tilegrad.eager._core.tensor import Tensor

Edge: TypeAlias = "tuple[Node, int]"
Gradients: TypeAlias = "Sequence[Tensor | None]"
Hooks: TypeAlias = dict[Any, Callable[..., Any]]

_numbers = itertools.count()


class RemovableHandle:
    """Adds a hook to a table, and can take it out again."""

    def __init__(self, hooks: Hooks, hook: Callable[..., Any], prepend: bool = False) -> None:
        self._hooks, self.id = hooks, next(_numbers)
        hooks[self.id] = hook
        for key in list(hooks)[:-1] if prepend else ():
            hooks[key] = hooks.pop(key)

    def remove(self) -> None:
        """Takes the hook out, if it is still there."""
        self._hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Node:
    """One step of the backward pass. Its edges lead to nodes with lower numbers."""

    _output_count = 1
    _hooks_compile = False
    _forward_stack = ""
    _tensor_hooks: dict[int, Hooks] | None = None
    _retaining: dict[int, ref[Tensor]] | None = None
    _pre_hooks: Hooks | None = None
    _post_hooks: Hooks | None = None

    def __init__(self, edges: Sequence[Edge | None]) -> None:
        self._edges, self._number = edges, next(_numbers)
        if anomaly.get()[0]:
            self._forward_stack = "".join(traceback.format_stack())

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"

    def name(self) -> str:
        """The call that this differentiates, as in `MulBackward0`."""
        return type(self).__name__

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """For each input, the node that takes its gradient and which of that node's it is."""
        return tuple(edge or (None, 0) for edge in self._edges)

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(grad_outputs)` runs before this node, and may return others."""
        self._check_hookable()
        self._pre_hooks = self._pre_hooks or {}
        return RemovableHandle(self._pre_hooks, hook)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(grad_inputs, grad_outputs)` runs after this node, and may return other inputs'."""
        self._check_hookable()
        self._post_hooks = self._post_hooks or {}
        return RemovableHandle(self._post_hooks, hook)

    def _check_hookable(self) -> None:
        if tracing.get() and not self._hooks_compile:
            raise Error(
                f"A hook on the autograd node {self.name()} cannot be compiled. Use "
                "Tensor.register_hook, or Module.register_full_backward_hook."
            )

    def _hooks_of(self, output: int) -> Hooks | None:
        return self._tensor_hooks.get(output) if self._tensor_hooks else None

    def _run(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        for hook in list(self._pre_hooks.values()) if self._pre_hooks else ():
            gradients = _replaced(gradients, hook(tuple(gradients)))
        results = self._pull_back(gradients, needed)
        for hook in list(self._post_hooks.values()) if self._post_hooks else ():
            results = _replaced(results, hook(tuple(results), tuple(gradients)))
        return results

    def _pull_back(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        """Turns the gradients of the outputs into one for each edge."""
        raise Error("A tensor from an earlier trace was used. Don't keep tensors of `forward`.")

    def _release(self) -> None:
        """Frees what was saved for the backward pass."""


def hooked(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    """Checks the gradient that a hook returned."""
    if old is not None and new is not None and (old.shape, old.dtype) != (new.shape, new.dtype):
        raise Error(
            f"A hook has changed the size or type of a gradient, from {old.dtype}{list(old.shape)} "
            f"to {new.dtype}{list(new.shape)}."
        )
    return new


def _replaced(old: Gradients, new: Gradients | None) -> Gradients:
    if new is not None and len(new) != len(old):
        raise Error(f"A hook returned {len(new)} gradients in the place of {len(old)}.")
    return old if new is None else list(map(hooked, old, new))


def accumulate(x: Tensor, gradient: Tensor) -> None:
    if x._grad is None:
        x._grad = gradient.clone()
    elif grad_enabled.get():
        x._grad = x._grad + gradient
    else:
        x._grad.add_(gradient)


class AccumulateGrad(Node):
    """Adds to the `grad` of a leaf."""

    def __init__(self, variable: Tensor) -> None:
        super().__init__(())
        self.variable = variable

    def _hooks_of(self, output: int) -> Hooks | None:
        return self.variable._backward_hooks

    def _pull_back(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        if gradients[0] is not None and self.variable.requires_grad:
            accumulate(self.variable, gradients[0])
        return ()


class AsStridedBackward0(Node):
    """Leads from a view to its base, whose history has changed since the view was taken."""

    def __init__(self, base: Tensor, positions: NDArray) -> None:
        super().__init__([base._edge()])
        self._shape, self._positions = base.shape, positions

    def _pull_back(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        (g,) = gradients
        return [g if g is None else g.new_zeros(self._shape).put(self._positions, g, True)]


class CopySlices(Node):
    """Leads from a base to its old self, and to what was written through a view of it."""

    def __init__(self, base: Tensor, written: Edge, positions: NDArray) -> None:
        super().__init__([base._edge(), written])
        self._positions = positions

    def _pull_back(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        if (g := gradients[0]) is None:
            return None, None
        return g.put(self._positions, g.new_zeros(self._positions.shape)), g.take(self._positions)


def freed() -> Error:
    return Error(
        "Trying to backward through the graph a second time, or to read its saved tensors, after "
        "a backward pass freed them. Pass retain_graph=True to that first pass."
    )


def overwritten(node: Node, array: NDArray, version: int, expected: int) -> Error:
    return Error(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {node.name()} saved a {array.dtype}{list(array.shape)} at version {expected}, "
        f"and it is at version {version}. Clone it before the write. Under "
        "autograd.detect_anomaly() you are shown the call that saved it."
    )
