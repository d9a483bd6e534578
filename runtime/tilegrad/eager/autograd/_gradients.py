"""The two ways to start a backward pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.context import Switch, grad_enabled
from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.errors import Error, InvalidTypeError

Tensors = Tensor | Iterable[Tensor]
Seeds = Tensor | Iterable[Tensor | None] | None


def _listed(tensors: Tensor | Iterable[Any]) -> list[Any]:
    many = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor)
    return list(tensors) if many else [tensors]


def _seeds(outputs: Tensors, gradients: Seeds, create_graph: bool) -> list[tuple[Tensor, Tensor]]:
    roots = _listed(outputs)
    given = [None] * len(roots) if gradients is None else _listed(gradients)
    if len(given) != len(roots):
        raise Error(f"got {len(roots)} tensors and {len(given)} gradients")
    seeds = []
    for i, (y, g) in enumerate(zip(roots, given, strict=True)):
        if not y.requires_grad:
            raise Error(f"element {i} of tensors does not require grad and does not have a grad_fn")
        if g is None and y.numel() != 1:
            raise Error(
                "grad can be implicitly created only for scalar outputs. Reduce it with sum()."
            )
        if not isinstance(g, Tensor | None):
            raise InvalidTypeError(f"gradients must be tensors or None, not {type(g).__name__}")
        if g is not None and g.shape != y.shape:
            raise Error(f"Mismatch in shape: output {i} has {y.shape}, and its gradient {g.shape}.")
        with Switch(grad_enabled, create_graph):
            seeds.append((y, y.new_ones(y.shape) if g is None else g.to(y.dtype)))
    return seeds


def _inputs(inputs: Tensors) -> list[Tensor]:
    if not (tensors := _listed(inputs)):
        raise Error("`inputs` cannot be empty.")
    if not all(x.requires_grad for x in tensors):
        raise Error("One of the differentiated Tensors does not require grad")
    return tensors


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Adds the gradients of `tensors` to the `grad` of all leaves, or else of `inputs`."""
    seeds = _seeds(tensors, grad_tensors, create_graph)
    targets = None if inputs is None else _inputs(inputs)
    for x in targets or ():
        x.retain_grad()
    retain = create_graph if retain_graph is None else retain_graph
    mode().gradients(seeds, targets, True, retain, create_graph)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Returns the gradients of `outputs` at `inputs`, and leaves every leaf's `grad` alone."""
    if not only_inputs:
        raise Error("only_inputs=False is gone from PyTorch. Use autograd.backward for the rest.")
    seeds, targets = _seeds(outputs, grad_outputs, create_graph), _inputs(inputs)
    retain = create_graph if retain_graph is None else retain_graph
    found = mode().gradients(seeds, targets, False, retain, create_graph)
    if materialize_grads:
        return tuple(
            x.new_zeros(x.shape, requires_grad=create_graph) if g is None else g
            for x, g in zip(targets, found, strict=True)
        )
    if not allow_unused and any(g is None for g in found):
        raise Error(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True to get None for it."
        )
    return tuple(found)
