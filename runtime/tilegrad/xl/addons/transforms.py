"""Automatic gradient graphs of modules."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np

from tilegrad.xl import dtypes
from tilegrad.xl.addons.graph import GraphWithNamedArgs
from tilegrad.xl.addons.variable_factory import NamedVariableFactories, VariableFactory
from tilegrad.xl.errors import check_type
from tilegrad.xl.ops import add_, var_updates
from tilegrad.xl.tensor import Tensor
from tilegrad.xl.transforms.connections import Pairs, Tensors


def autodiff(
    graph: GraphWithNamedArgs,
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Pairs = None,
) -> GraphWithNamedArgs:
    """The automatic gradient graph, which uses the `build_grad` of called modules only."""
    check_type(graph, GraphWithNamedArgs, "For a plain graph, use `xl.transforms.autodiff`.")
    return graph._automatic(grads_provided, grads_required, called_graphs_grad_info)


def autodiff_with_accumulation(
    graph: GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[Tensor],
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Pairs = None,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """Each call of the gradient graph folds the listed gradients into running means.

    Those are its inputs `accum.<name>`. Zeroing `mean_accum_counter` starts them anew.
    """
    accumulated, returned = list(tensors_to_accumulate_grads), list(grads_required or ())
    required = [*returned, *(t for t in accumulated if t not in returned)]
    result = autodiff(graph, grads_provided, required, called_graphs_grad_info)
    gradients = dict(zip(required, result.graph.outputs, strict=True))
    names = {t: name for name, t in graph.args.to_dict().items()}
    factories = NamedVariableFactories()

    def state(name: str, shape: tuple[int, ...], dtype: dtypes.dtype) -> Tensor:
        factory = VariableFactory(partial(np.zeros, shape), dtype, name, by_ref=True)
        factories.insert(name, factory)
        result.args.insert(name, tensor := factory.create_input())
        return tensor

    with result.graph:
        means = [state(f"accum.{names.get(t, t.name)}", t.shape, t.dtype) for t in accumulated]
        counter = state("mean_accum_counter", (), dtypes.float32)
        for t, mean in zip(accumulated, means, strict=True):
            var_updates.accumulate_mean_(mean, gradients[t], counter)
        add_(counter, 1)
    del result.graph._outputs[len(returned) :]
    result.grad_graph_info.outputs = tuple(returned)
    return factories, result
