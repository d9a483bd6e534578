"""Builds gradient graphs with the compiler's reverse walk.

A graph is traced into steps, the walk adds those of the backward pass, and the ones that the
gradients depend on are recorded as a new graph. A node that is not a function of `op`, such as a
call, is one opaque step, whose gradient is another.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tilegrad.xl import nodes
from tilegrad.xl.errors import check
from tilegrad.xl.graph import Graph
from tilegrad.xl.ops.calls import call
from tilegrad.xl.ops.collectives import _all_reduce
from tilegrad.xl.tensor import Constant, Tensor, graph_input, graph_output, type_of
from tilegrad.xl.transforms.connections import GradGraphInfo
from tilegrad.xl.transforms.reverse_loops import ReverseLoop
from tilegrad_compiler.autodiff.walk import backward, downstream
from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.routines import Tracer
from tilegrad_compiler.core.values import (
    Array,
    Inputs,
    Operator,
    Step,
    Thunks,
    Value,
    apply,
    interpreting,
    op,
    zeros_like,
)
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.operators.table import computed

_OPAQUE = Operator("Opaque")
"""A step of the backward pass that is recorded by its attribute `record`."""


class Differentiation:
    """One use of `autodiff`. No forward graph gains an output until all of it has worked."""

    def __init__(self, given: Mapping[Graph, GradGraphInfo], whole_callees: bool) -> None:
        for graph, info in given.items():
            check(
                isinstance(info, GradGraphInfo) and info.forward_graph is graph,
                "`called_graphs_grad_info` must map each Graph to its own GradGraphInfo.",
            )
        self._given, self._whole_callees = given, whole_callees
        self._built: dict[tuple[object, ...], GradGraphInfo] = {}

    def pairs(self) -> dict[Graph, GradGraphInfo]:
        return {**self._given, **{info.forward_graph: info for info in self._built.values()}}

    def of_root(
        self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        check(
            graph is not graph.ir.main_graph,
            "The main graph cannot be differentiated. Put the model in a graph of its own.",
        )
        root = self._of(graph, provided, required)
        for info in self._built.values():
            forward = info.forward_graph
            for t in info._saved:
                if t not in forward._inputs and t not in forward._outputs:
                    forward._save(t)
        return root

    def of_callee(
        self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        if graph in self._given:
            return _covering(self._given[graph], provided, required)
        if graph._has_own_gradient:
            raise Error(
                f"{graph} is marked as unsafe to autodiff, as its module has `build_grad`. Call it "
                "through `call_module`, or put its GradGraphInfo in `called_graphs_grad_info`."
            )
        if self._whole_callees:  # the user gets these, and may call them from elsewhere
            provided = list(dict.fromkeys([*graph._results(), *provided]))
            required = graph.inputs
        return self._of(graph, provided, required)

    def _of(
        self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        key = (graph, tuple(provided), tuple(required))
        if key not in self._built:
            self._built[key] = _Reversal(self, graph).gradient_graph(provided, required)
        return self._built[key]


def _covering(
    info: GradGraphInfo, provided: Sequence[Tensor], required: Sequence[Tensor]
) -> GradGraphInfo:
    """A given pair, which must not lose a gradient."""
    for name, needed, present in [
        ("grads_provided", provided, info._provided),
        ("grads_required", required, info.outputs),
    ]:
        if missing := [t.name for t in needed if t not in present]:
            raise Error(
                f"A gradient flows through {', '.join(missing)} of {info.forward_graph}, which its "
                f"gradient graph leaves out. Add that to its `{name}`, or stop the gradient with "
                "`ops.detach` or the caller's own `grads_provided` and `grads_required`."
            )
    return info


class _Reversal:
    """The differentiation of one graph."""

    def __init__(self, job: Differentiation, graph: Graph) -> None:
        self.job, self.graph, self.trace = job, graph, Tracer()
        self.values: dict[Tensor, Value] = {}
        self.active: set[Value] = set()

    def gradient_graph(
        self, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        seeds = [type_of(y.spec) for y in provided]
        with interpreting(self.trace):
            for node in self.graph._nodes:
                self._trace(node)
            forward = list(self.trace.steps)
            wrt = [self._value(x) for x in required if x.dtype.is_floating_point]
            self.active = downstream(forward, wrt)
            totals = backward(forward, zip(map(self._value, provided), seeds, strict=True), wrt)
            results = [totals.get(x) or zeros_like(x) for x in map(self._value, required)]
        named = {value for t, value in self.values.items() if not isinstance(t, Constant)}
        # A value inside a forward operation has no tensor to be saved as, so it is computed again.
        steps = live_steps(self.trace.steps, results, given=named)
        needed = {*results, *(x for step in steps for x in step.inputs if x)}
        saved = [t for t in (*self.graph.inputs, *self.values) if self.values.get(t) in needed]
        saved = [t for t in dict.fromkeys(saved) if not isinstance(t, Constant)]
        with self.graph.ir.create_empty_graph(f"{self.graph.name}_grad") as graph:
            tensors = _Tensors()
            for y, seed in zip(provided, seeds, strict=True):
                tensors[seed] = graph_input(y.shape, y.dtype, f"{y.name}_grad")
            for t in saved:
                tensors[self.values[t]] = graph_input(t.shape, t.dtype, t.name)
            for step in steps:
                tensors.record(step)
            for result in results:
                graph_output(tensors[result])
        return GradGraphInfo(graph, self.graph, provided, saved, required)

    def _value(self, t: Tensor) -> Value:
        if t not in self.values:
            self.values[t] = t._value if isinstance(t, Constant) else type_of(t.spec)
        return self.values[t]

    def _trace(self, node: nodes.Node) -> None:
        if written := node.writes():
            raise Error(
                f"{self.graph} cannot be differentiated: it contains a modifying op, {node.name}, "
                f"which changes {written[0].name} in place. Use the out-of-place form.",
                str(node.origin),
            )
        inputs = [self._value(x) for x in node.inputs]
        if isinstance(node, nodes.Block):  # which writes nothing, so only its last pass counts
            for inner in node.graph._nodes:
                self._trace(inner)
        elif isinstance(node, nodes.Compute):
            start = len(self.trace.steps)
            results = node.function(*inputs)
            fresh = {y for step in self.trace.steps[start:] for y in step.outputs}
            for t, y in zip(node.outputs, results, strict=True):
                self.values[t] = y if y in fresh else op.Identity(y)
                fresh.discard(y)
        elif node.inputs and node.outputs:
            operator = Operator(node.name, gradient=partial(self._opaque_gradient, node))
            outputs = [self._value(y) for y in node.outputs]
            self.trace.steps.append(Step(operator, inputs, {}, outputs))

    def _opaque_gradient(self, node: nodes.Node, g: Value | Inputs, *_: object) -> Thunks:
        gradients = [g] if isinstance(g, Value) else g
        if isinstance(node, nodes.AllReduce) and node.reduction in ("add", "mean"):
            kind, group = node.reduction, node.group
            passes = tuple("forward" if x == "backward" else "backward" for x in node.passes)
            results: Inputs = self._opaque(
                lambda t: [_all_reduce(t, kind, group, None, passes)], gradients, node.inputs
            )
        elif isinstance(node, nodes.Repeat):
            results = self._repeat_gradient(node, gradients)
        elif isinstance(node, nodes.Call):
            results = self._call_gradient(node, gradients)
        else:
            raise UnsupportedError(
                f"{node.name} has no gradient. Write one with `build_grad`.", str(node.origin)
            )
        return computed(results)

    def _call_gradient(self, node: nodes.Call, gradients: Inputs) -> Inputs:
        flowing: dict[Tensor, Value] = {}
        for y, g in zip(node.fetched, gradients, strict=False):
            if g is not None:
                flowing[y] = flowing[y] + g if y in flowing else g
        arguments = node.arguments()
        needed = [x for x, t in arguments.items() if self._value(t) in self.active]
        info = self.job.of_callee(node.graph, list(flowing), needed)
        operands = [
            flowing.pop(y) if y in flowing else zeros_like(type_of(y.spec)) for y in info._provided
        ]
        operands += [self._value(node.outer(t)) for t in info._saved]
        outputs = self._opaque(partial(call, info.graph), operands, info.outputs)
        by_input = dict(zip(info.outputs, outputs, strict=True))
        return [by_input.get(x) for x in arguments]

    def _repeat_gradient(self, node: nodes.Repeat, gradients: Inputs) -> Inputs:
        arguments, count = node.arguments(), len(node.fetched)
        carried, seeds = {}, []
        for x, y, g in zip(arguments, node.fetched, gradients, strict=False):
            if x.dtype.is_floating_point:  # an earlier pass may need it, even if the last does not
                carried[x] = y
                seeds.append(g or zeros_like(type_of(y.spec)))
        shared = [x for x in list(arguments)[count:] if self._value(arguments[x]) in self.active]
        seeded = {t: g for t, g in zip(node.stacked, gradients[count:], strict=False) if g}
        provided, required = list(dict.fromkeys([*carried.values(), *seeded])), [*carried, *shared]
        info = self.job.of_callee(node.graph, provided, required)
        saved = [self._value(node.outer(t)) for t in info._saved]
        loop = ReverseLoop(info, node.count, carried, shared, list(seeded))
        outputs = self._opaque(loop, [*seeds, *seeded.values(), *saved], required)
        by_input = dict(zip(required, outputs, strict=True))
        return [by_input.get(x) for x in arguments]

    def _opaque(
        self, record: Callable[..., Sequence[Tensor]], inputs: Inputs, like: Sequence[Tensor]
    ) -> list[Value]:
        outputs = [type_of(t.spec) for t in like]
        self.trace.steps.append(Step(_OPAQUE, inputs, {"record": record}, outputs))
        return outputs


class _Tensors(dict[Value, Tensor]):
    """The gradient graph's tensor for each traced value."""

    def __missing__(self, value: Value) -> Tensor:
        assert isinstance(value, Array)
        self[value] = Constant(value.data, "c")
        return self[value]

    def record(self, step: Step) -> None:
        inputs = [self[x] for x in step.inputs if x is not None]
        if step.operator is _OPAQUE:
            outputs = step.attributes["record"](*inputs)
        else:
            outputs = nodes.compute_all(step.operator.name, partial(_again, step), *inputs)
        self.update(zip(step.outputs, outputs, strict=False))


def _again(step: Step, *present: Value) -> Sequence[Value]:
    values = iter(present)
    operands = [None if x is None else next(values) for x in step.inputs]
    return apply(step.operator.name, *operands, **step.attributes)
