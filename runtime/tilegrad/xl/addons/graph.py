"""Graphs whose variable inputs have names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tilegrad.xl import ops
from tilegrad.xl.addons.custom_gradients import build_gradient_graph, has_build_grad
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.errors import check
from tilegrad.xl.graph import Graph
from tilegrad.xl.ops.calls import Argument, CallSiteInfo, InputsDict
from tilegrad.xl.tensor import Tensor, graph_input
from tilegrad.xl.transforms.autodiff import GradGraphInfo, autodiff
from tilegrad.xl.transforms.connections import Pairs, Tensors
from tilegrad_compiler.errors import Error, MissingAttributeError

if TYPE_CHECKING:
    from tilegrad.xl.addons.module import Module

METHODS = ("auto", "build_grad", "autodiff")


def input_like(x: Tensor) -> Tensor:
    """An input of the current graph that passes on to the input `x` of another."""
    return graph_input(x.shape, x.dtype, x.name, x in x._graph._by_ref, x.meta_shape)


class BoundGraph:
    """A graph with the caller's tensors for some of its inputs."""

    def __init__(self, graph: Graph, args: InputsDict | None = None) -> None:
        self.graph, self.args = graph, dict(args or {})

    def call(self, *tensors: Argument, args: InputsDict | None = None) -> tuple[Tensor, ...]:
        """`ops.call` with the bound inputs, which `args` adds to or overrides."""
        return self.call_with_info(*tensors, args=args).outputs

    def call_with_info(self, *tensors: Argument, args: InputsDict | None = None) -> CallSiteInfo:
        """`call`, whose result also maps the graph's tensors to the caller's."""
        return ops.call_with_info(self.graph, *tensors, inputs_dict={**self.args, **(args or {})})


class GraphWithNamedArgs:
    """A `graph`, and in `args` its variable inputs by name."""

    def __init__(
        self,
        graph: Graph,
        args: NamedTensors | None = None,
        grad_graph_info: GradGraphInfo | None = None,
        from_module: Module | None = None,
        aux: Mapping[str, Any] | None = None,
        called_graphs_grad_info: Pairs = None,
    ) -> None:
        self.graph, self.args = graph, args or NamedTensors()
        self.from_module, self.aux = from_module, dict(aux or {})
        self.called_graphs_grad_info = dict(called_graphs_grad_info or {})
        self._grad_graph_info = grad_graph_info
        self._differentiated = False

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        """How this gradient graph connects to its forward graph."""
        if self._grad_graph_info is None:
            raise MissingAttributeError(
                f"Not a gradient graph: {self.graph}. `autodiff` makes one."
            )
        return self._grad_graph_info

    def bind(self, named_tensors: NamedTensors | None = None) -> BoundGraph:
        """This graph with these tensors for its `args` of the same names. Others are ignored."""
        return BoundGraph(self.graph, self.args.to_mapping(named_tensors or NamedTensors()))

    def call(self, *tensors: Argument, args: InputsDict | None = None) -> tuple[Tensor, ...]:
        """`ops.call`, where `args` maps the graph's inputs to the caller's tensors."""
        return self.bind().call(*tensors, args=args)

    def call_with_info(self, *tensors: Argument, args: InputsDict | None = None) -> CallSiteInfo:
        """`call`, whose result also maps the graph's tensors to the caller's."""
        return self.bind().call_with_info(*tensors, args=args)

    def _like_args(self, named: NamedTensors) -> dict[Tensor, Tensor]:
        """Gives this graph an input of the same name for each of another graph's."""
        inputs: dict[Tensor, Tensor] = {}
        for name, x in named.to_dict().items():
            self.args.insert(name, inputs.setdefault(x, input_like(x)))
        return inputs

    def print_schedule(self) -> str:
        """The graph as text, one operation to a line."""
        graph = self.graph
        inputs = ", ".join(f"{x.name}: {x.spec}" for x in graph.inputs)
        body = [*map(str, graph._nodes), f"return {', '.join(y.name for y in graph.outputs)}"]
        return "\n  ".join([f"{graph.name}({inputs}):", *body])

    def autodiff(
        self,
        grads_provided: Tensors = None,
        grads_required: Tensors = None,
        called_graphs_grad_info: Pairs = None,
        method: str = "auto",
        force: bool = False,
    ) -> GraphWithNamedArgs:
        """The gradient graph: by default from the module's `build_grad`, if it has one."""
        check(method in METHODS, f"method should be one of {METHODS}, not {method!r}.")
        if self._differentiated and not force:
            raise Error(f"Autodiff has already been applied to {self.graph}. Pass `force=True`.")
        if has_build_grad(self.from_module) and method != "autodiff":
            info = build_gradient_graph(self, grads_provided, grads_required)
            result = GraphWithNamedArgs(info.graph, grad_graph_info=info)
        elif method == "build_grad":
            raise Error(
                'method="build_grad" works only if `from_module` is specified, '
                "and that module implements `build_grad`."
            )
        else:
            result = self._automatic(grads_provided, grads_required, called_graphs_grad_info)
        self._differentiated = True
        return result

    def _automatic(
        self,
        provided: Tensors,
        required: Tensors,
        pairs: Pairs,
    ) -> GraphWithNamedArgs:
        pairs = {**self.called_graphs_grad_info, **(pairs or {})}
        info = autodiff(self.graph, provided, required, pairs)
        return GraphWithNamedArgs(info.graph, grad_graph_info=info)
