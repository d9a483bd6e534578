"""Automatic gradient graphs of modules, and what can be made of them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np

from tilegrad.xl import dtypes, nodes
from tilegrad.xl.addons.graph import GraphWithNamedArgs, input_like
from tilegrad.xl.addons.named_replica_grouping import NamedReplicaGrouping
from tilegrad.xl.addons.variable_factory import NamedVariableFactories, VariableFactory
from tilegrad.xl.errors import check, check_type
from tilegrad.xl.ops import add_, call, call_with_info, var_updates
from tilegrad.xl.tensor import Tensor, graph_output
from tilegrad.xl.transforms.connections import GradGraphInfo, Pairs, Tensors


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
    replica_groupings: NamedReplicaGrouping | None = None,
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
    groupings = replica_groupings.to_dict() if replica_groupings else {}

    def state(name: str, shape: tuple[int, ...], dtype: dtypes.dtype) -> Tensor:
        grouping = groupings.get(name.removeprefix("accum."))
        factory = VariableFactory(partial(np.zeros, shape), dtype, name, True, grouping)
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


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """A gradient graph that takes only the forward graph's inputs, and runs that graph again."""
    old, forward = grad_graph.grad_graph_info, grad_graph.grad_graph_info.forward_graph
    effects = nodes.HostLoad | nodes.HostStore | nodes.RemoteStore
    check(
        not forward._written_inputs()
        and not any(isinstance(n, effects) for n in forward._all_nodes()),
        f"{forward} cannot run twice: it uses streams, or writes outside itself.",
    )
    with forward.ir.create_empty_graph(f"{old.graph.name}_recomputed") as graph:
        info = GradGraphInfo(graph, forward, old._provided, forward.inputs, old.outputs)
        result = GraphWithNamedArgs(graph, grad_graph_info=info)
        gradients = list(map(input_like, old.graph.inputs[: len(old._provided)]))
        inputs = list(map(input_like, forward.inputs))
        again = call_with_info(forward, [_anew(x, *gradients[:1]) for x in inputs])
        given = old.inputs_dict(again) | result._like_args(grad_graph.args)
        for y in call(old.graph, gradients, inputs_dict=given):
            graph_output(y)
    return result


def _anew(x: Tensor, *later: Tensor) -> Tensor:
    """Otherwise the compiler would see the repetition, and keep the first results."""
    if not later:
        return x
    y = Tensor(x._graph, x.spec, x.name)
    nodes.record(nodes.Anew("anew", [x, *later], [y]))
    return y
