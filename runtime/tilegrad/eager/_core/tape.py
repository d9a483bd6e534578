"""Computes a function with the numpy kernels, and differentiates the steps that it took."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tilegrad.eager._core.context import grad_enabled
from tilegrad.eager._core.generator import drawing_from
from tilegrad.eager._core.nodes import Edge, Gradients, Node, freed, overwritten
from tilegrad.eager._core.tensor import Tensor, Writes, over
from tilegrad.eager._core.types import Defaults
from tilegrad_compiler.autodiff.walk import backward, downstream
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import (
    Array,
    Attributes,
    Inputs,
    Interpreter,
    Operator,
    Step,
    Value,
    interpreting,
    zeros_like,
)
from tilegrad_compiler.errors import Error

_VIEWS = frozenset({"Reshape", "Transpose", "Slice", "Expand"})
# PyTorch makes a tensor of a number that is an operand of these.
_ARITHMETIC = frozenset({"AddBackward0", "SubBackward0", "MulBackward0", "DivBackward0"})
_SCALING = frozenset({"MulBackward0", "DivBackward0"})


class Tape(Interpreter):
    """Computes, and notes each step. Reading one of the `lost` values raises its error."""

    def __init__(self, lost: Mapping[Value | None, Callable[[], Error]] | None = None) -> None:
        self.default_float = Defaults.float_type
        self.steps: list[Step] = []
        self._lost = lost

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        for x in inputs if self._lost else ():
            if self._lost and x in self._lost:
                raise self._lost[x]()
        if operator.name in _VIEWS and operator.kernel:  # widening 16-bit floats would copy them
            operator.output_types(inputs, attributes)
            outputs: Sequence[Value] = [Array(operator.kernel(array_of(inputs[0]), **attributes))]
        else:
            outputs = super().apply(operator, inputs, attributes)
        self.steps.append(Step(operator, inputs, attributes, outputs))
        return outputs

    def random_stream(self) -> tuple[Value, int]:
        return Array(drawing_from.get()._advance()), 0


def array_of(value: Value | None) -> NDArray:
    assert isinstance(value, Array)
    return value.data


def with_own_storage(results: Inputs, sources: Iterable[Tensor]) -> list[Tensor | None]:
    """Contiguous tensors that share storage with nothing else."""
    taken = {id(x._array) for x in sources}
    tensors: list[Tensor | None] = []
    for value in results:
        if value is None:
            tensors.append(None)
            continue
        array = array_of(value)
        if array.base is not None or id(array) in taken or not array.flags.c_contiguous:
            array = np.array(array, order="C")
        taken.add(id(array))
        tensors.append(over(array))
    return tensors


class Watch(NamedTuple):
    """Storage that saved values may lie in, and how often it had been written by then."""

    array: NDArray
    writes: Writes
    version: int


def watches_of(tensors: Iterable[Tensor | None]) -> list[Watch]:
    return [Watch(x._array, x._writes, x._writes.count) for x in tensors if x is not None]


class TapeNode(Node):
    """One call of a function. Its backward step is the compiler's walk over the call's steps."""

    def __init__(
        self,
        edges: Sequence[Edge | None],
        inputs: Sequence[Value],
        steps: Sequence[Step],
        outputs: Inputs,
        watches: Sequence[Watch],
    ) -> None:
        super().__init__(
            [*edges, None] if len(edges) == 1 and self.name() in _ARITHMETIC else edges
        )
        self._inputs, self._steps, self._outputs, self._watches = inputs, steps, outputs, watches
        self._output_count = len(outputs)
        self._freed: Sequence[Value] | None = None

    def adopt(self, results: Gradients) -> None:
        """Becomes the `grad_fn` of the results that a gradient can flow back from."""
        sources = [x for x, edge in zip(self._inputs, self._edges, strict=False) if edge]
        active = downstream(self._steps, sources)
        for i, (value, y) in enumerate(zip(self._outputs, results, strict=True)):
            if y is not None and value in active:
                y._node, y._output = self, i

    def _pull_back(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        if self._freed is not None and (self.name() in _SCALING or not self._outputs):
            raise freed()
        given = [g for g in gradients if g is not None]
        if not given:
            return [None] * len(needed)
        seeds = [
            (y, Array(g._array))
            for y, g in zip(self._outputs, gradients, strict=True)
            if y is not None and g is not None
        ]
        wrt = [x for x, wanted in zip(self._inputs, needed, strict=False) if wanted]
        with interpreting(tape := Tape(self._lost())):
            totals = backward(self._steps, seeds, wrt)
            values = [
                (totals.get(x) or zeros_like(x)) if wanted else None
                for x, wanted in zip(self._inputs, needed, strict=False)
            ]
        values += [None] * (len(needed) - len(values))
        results = with_own_storage(values, given)
        if grad_enabled.get():
            self._record(tape.steps, [seed for _, seed in seeds], given, values, results)
        return results

    def _lost(self) -> dict[Value | None, Callable[[], Error]]:
        """The saved values that were freed or overwritten. Only reading one is an error."""
        lost: dict[Value | None, Callable[[], Error]] = dict.fromkeys(self._freed or (), freed)
        for array, writes, version in self._watches:
            if writes.count != version:
                error = overwritten(self, array, writes.count, version)
                for step in self._steps:
                    for x in (*step.inputs, *step.outputs):
                        if isinstance(x, Array) and np.may_share_memory(x.data, array):
                            lost[x] = lambda error=error: error  # type: ignore[misc]
        return lost

    def _record(
        self,
        steps: Sequence[Step],
        seeds: Sequence[Value],
        given: Sequence[Tensor],
        values: Inputs,
        results: Gradients,
    ) -> None:
        """Makes a backward step differentiable: it continues the forward steps that it read."""
        edges: dict[Value, Edge | None] = dict(zip(self._inputs, self._edges, strict=False))
        edges.update({seed: g._edge() for seed, g in zip(seeds, given, strict=True)})
        reached, kept = set(values), []
        for step in reversed([*self._steps, *steps]):
            if reached.isdisjoint(step.outputs):
                continue
            if len(step.outputs) == 1 and step.outputs[0] in self._outputs:
                edges[step.outputs[0]] = self, list(self._outputs).index(step.outputs[0])
            else:
                kept.append(step)
                reached.update(step.inputs)
        edges = {x: edge for x, edge in edges.items() if x in reached}
        watches = [*self._watches, *watches_of([*given, *results])]
        kind = node_type(self.name().removesuffix("0"))
        kind(list(edges.values()), list(edges), kept[::-1], values, watches).adopt(results)

    def _release(self) -> None:
        """Keeps the shapes, so that a step that reads no saved value can run again."""
        if self._freed is not None:
            return
        made = (y for step in self._steps for y in step.outputs)
        hollow = {x: Value(x.shape, x.dtype) for x in (*self._inputs, *made)}
        self._freed, self._watches = list(hollow.values()), ()
        if self.name() in _SCALING or any("backward" in s.attributes for s in self._steps):
            self._inputs = self._steps = self._outputs = ()
            return
        self._inputs = [hollow[x] for x in self._inputs]
        self._outputs = [y and hollow.get(y) for y in self._outputs]
        self._steps = [
            Step(op, [x and hollow.get(x, x) for x in ins], attributes, [hollow[y] for y in outs])
            for op, ins, attributes, outs, _ in self._steps
        ]


@cache
def node_type(label: str) -> type[TapeNode]:
    """`index_select` has nodes of the type `IndexSelectBackward0`."""
    words = label.partition(".")[0].split("_")
    name = "".join(word[:1].upper() + word[1:] for word in words)
    return type(f"{name}Backward0", (TapeNode,), {})
