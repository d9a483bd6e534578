"""How a gradient graph connects to its forward graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from tilegrad.xl.errors import check, check_type
from tilegrad.xl.graph import Graph
from tilegrad.xl.ops.calls import CallSiteInfo
from tilegrad.xl.tensor import Tensor
from tilegrad_compiler.errors import InvalidTypeError


class ExpectedConnectionType(Enum):
    """Whether a connection carries a forward tensor or its gradient."""

    Fwd = "the forward tensor itself"
    FwdGrad = "its gradient"


@dataclass(frozen=True)
class ExpectedConnection:
    """What one input or output of a gradient graph stands for."""

    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor


class GradGraphInfo:
    """`expected_inputs` and `expected_outputs` go with the gradient graph's inputs and outputs."""

    def __init__(
        self,
        graph: Graph,
        forward_graph: Graph,
        provided: Sequence[Tensor],
        saved: Sequence[Tensor],
        required: Sequence[Tensor],
    ) -> None:
        self.graph, self.forward_graph = graph, forward_graph
        self._provided, self._saved = tuple(provided), tuple(saved)
        self.inputs, self.outputs = (*provided, *saved), tuple(required)

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        """The provided gradients, and then the forward tensors that are needed."""
        values = (ExpectedConnection(ExpectedConnectionType.Fwd, t) for t in self._saved)
        return (*_gradients_of(self._provided), *values)

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        """The gradient of each required input."""
        return _gradients_of(self.outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The caller's tensor for each input that takes a forward tensor."""
        _require_call_of(self.forward_graph, fwd_call_info, "graph that was differentiated")
        inputs = self.graph.inputs[len(self._provided) :]
        return dict(zip(inputs, map(fwd_call_info.graph_to_parent, self._saved), strict=False))

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The caller's gradient for each required input of the forward graph."""
        _require_call_of(self.graph, grad_call_info, "gradient graph")
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The gradient of each of the caller's inputs. One that was passed twice gets the sum."""
        _require_call_of(self.forward_graph, fwd_call_info, "graph that was differentiated")
        gradients: dict[Tensor, Tensor] = {}
        for x, g in self.fwd_graph_ins_to_grad_parent_outs(grad_call_info).items():
            t = fwd_call_info.graph_to_parent(x)
            with g._graph:
                gradients[t] = gradients[t] + g if t in gradients else g
        return gradients


Tensors = Iterable[Tensor] | None
Pairs = Mapping[Graph, GradGraphInfo] | None


def _gradients_of(tensors: Iterable[Tensor]) -> tuple[ExpectedConnection, ...]:
    return tuple(ExpectedConnection(ExpectedConnectionType.FwdGrad, t) for t in tensors)


def _require_call_of(graph: Graph, call: CallSiteInfo, role: str) -> None:
    if call.called_graph is not graph:
        raise InvalidTypeError(
            f"The called {call.called_graph} does not match the {role}, {graph}."
        )


def chosen_gradients(
    graph: Graph, provided: Tensors, required: Tensors
) -> tuple[list[Tensor], list[Tensor]]:
    """`grads_provided` and `grads_required`, checked, or their defaults."""
    check_type(graph, Graph, "`ir.create_graph` makes one, and a module's is its `.graph`.")
    for given in (provided, required):
        check(not isinstance(given, Tensor), f"Gradients are chosen in lists: write [{given}].")
    outputs = graph._results() if provided is None else list(provided)
    inputs = list(graph.inputs if required is None else required)
    for name, chosen, kind, allowed in [
        ("grads_provided", outputs, "output", graph.outputs),
        ("grads_required", inputs, "input", graph.inputs),
    ]:
        for t in chosen:
            opening = f"A Tensor specified in `{name}`"
            check(t in allowed, f"{opening} is not a {kind} of `fwd_graph`: {t}.")
            # A graph that returns a tensor twice gets a gradient for each by default.
            by_default = chosen is outputs and provided is None
            check(by_default or chosen.count(t) == 1, f"{opening} appears more than once: {t}.")
    return outputs, inputs
