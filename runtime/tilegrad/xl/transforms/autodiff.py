"""Automatic differentiation of a graph."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Literal, overload

from tilegrad.xl.graph import Graph
from tilegrad.xl.transforms.connections import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
    Pairs,
    Tensors,
    chosen_gradients,
)
from tilegrad.xl.transforms.gradient_graphs import Differentiation

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]


@overload
def autodiff(
    graph: Graph,
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Pairs = None,
    return_all_grad_graphs: Literal[False] = False,
) -> GradGraphInfo: ...


@overload
def autodiff(
    graph: Graph,
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Pairs = None,
    *,
    return_all_grad_graphs: Literal[True],
) -> dict[Graph, GradGraphInfo]: ...


def autodiff(
    graph: Graph,
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Pairs = None,
    return_all_grad_graphs: bool = False,
) -> GradGraphInfo | dict[Graph, GradGraphInfo]:
    """Builds the gradient graph, and appends the intermediates it needs to `graph`'s outputs."""
    provided, required = chosen_gradients(graph, grads_provided, grads_required)
    job = Differentiation(called_graphs_grad_info or {}, whole_callees=return_all_grad_graphs)
    info = job.of_root(graph, provided, required)
    return job.pairs() if return_all_grad_graphs else info


class _CallableModule(ModuleType):
    """PopXL has a module and a function of this name, and an import may bind it to either."""

    __call__ = staticmethod(autodiff)


sys.modules[__name__].__class__ = _CallableModule
