"""The mode in which operators append to a graph, and the recorder that turns it on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from linecache import getline
from traceback import walk_tb
from typing import Any

import numpy as np

from tilegrad.eager._core.computing import Body, Mode, edges_of, views_of
from tilegrad.eager._core.context import Switch, grad_enabled, tracing
from tilegrad.eager._core.generator import draws_are_fixed
from tilegrad.eager._core.nodes import Gradients, Hooks, Node
from tilegrad.eager._core.numbers import Free, FreeCount, FreeFloat, passes_for, shown
from tilegrad.eager._core.tape import Tape
from tilegrad.eager._core.tensor import Tensor, Writes, over
from tilegrad.eager._core.types import Defaults
from tilegrad.eager.autograd.function import FunctionCtx
from tilegrad.eager.nn import Parameter
from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.freedom import Layout
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64, NDArray
from tilegrad_compiler.core.symbols import example, settled
from tilegrad_compiler.core.values import Array, Inputs, Value, apply, constant, interpreting, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import GraphBuilder


class CompiledBackward(Node):
    """The `grad_fn` of a recorded result. The compiler derives the backward pass itself."""


_LEN = len


def _length(sized: Any, /) -> Any:
    """The built-in `len` insists on a real integer, which would fix the size."""
    return sized.shape[0] if issubclass(type(sized), Tensor) and sized.ndim else _LEN(sized)


_FOR_FREE_NUMBERS = {"len": _length, "isinstance": passes_for}


class _Builder(GraphBuilder):
    def random_stream(self) -> tuple[Value, int]:
        return Tape().random_stream() if draws_are_fixed.get() else super().random_stream()


class EagerRecorder(Recorder):
    tensor_type, number_types = Tensor, (Free,)

    def __init__(self) -> None:
        super().__init__()
        self.builder = _Builder()
        self.builder.default_float = Defaults.float_type
        self._mode = _Recording(self)
        self.keepers: list[Tensor] = []
        """The function's own tensors that are to get a `grad`."""

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        try:
            with Switch(tracing, self._mode):
                yield
        except Error as error:  # it may come before the first node of its line
            line = _last_line_of_user(error)
            if line and line != self.builder.origin.source:
                error.location = error.location or line
            raise

    def gradient_mode(self, enabled: bool) -> AbstractContextManager[Any]:
        return Switch(grad_enabled, enabled)

    def type_of(self, tensor: Tensor) -> Value:
        return tensor._type

    def array_of(self, host: Tensor) -> NDArray:
        return host._array

    def stand_in(
        self, value: Value, like: Tensor | None = None, layout: Layout | None = None
    ) -> Tensor:
        if layout:
            self.watcher.builtins = _FOR_FREE_NUMBERS
        if like is None:  # a gradient, which `create_graph` makes differentiable
            tensor = _holding(value)
            tensor._node = CompiledBackward(()) if grad_enabled.get() else None
        else:
            tensor = _holding(value, Parameter if isinstance(like, Parameter) else Tensor)
            tensor._requires_grad = like.requires_grad
        return tensor

    def number(self, value: Value) -> Any:
        self.watcher.builtins = _FOR_FREE_NUMBERS
        if value.dtype in FLOATS:
            return FreeFloat(op.StopGradient(value).cast(FLOAT64))
        return shown(self.builder.symbol_for(value.cast(INT64), -math.inf))

    def count(self, value: Value) -> Any:
        self.watcher.builtins = _FOR_FREE_NUMBERS
        return FreeCount(value)

    def read(self, tensor: Tensor | Free) -> Value:
        return tensor.value() if isinstance(tensor, Free) else super().read(tensor)

    def gradient_on(self, host: Tensor) -> Tensor | None:
        return host._grad

    def gradient_keepers(self) -> list[Tensor]:
        tensors = (*(source.stand_in for source in self.sources.values()), *self.keepers)
        return [x for x in tensors if x.requires_grad and (x.is_leaf or x.retains_grad)]

    def is_stand_in(self, candidate: Any) -> bool:
        kind = type(candidate)
        return issubclass(kind, Free) or (issubclass(kind, Tensor) and candidate._alias is not None)

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Parameter)

    def make_real(self, stand_in: Tensor, elements: NDArray) -> None:
        stand_in._alias, stand_in._array = None, elements.copy()

    def alias_of(self, tensor: Tensor) -> Alias:
        alias = self._mode.local(tensor)._alias
        assert alias
        return alias


def _last_line_of_user(error: Error) -> str:
    for frame, number in reversed(list(walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("tilegrad", "tilegrad_compiler", "contextlib"):
            path = frame.f_code.co_filename
            return f"{path}:{number}: {getline(path, number).strip()}".rstrip(": ")
    return ""


def _holding(value: Value, kind: type[Tensor] = Tensor) -> Tensor:
    """Its array is never written, so it takes no memory. It tells views from copies."""
    tensor = over(np.empty(tuple(map(example, value.shape)), value.dtype), kind)
    tensor._alias = Alias(value)
    return tensor


def _own(value: Value) -> Value:
    """A value that no other tensor holds, so that a hook on it sees its uses alone."""
    tracked = grad_enabled.get() or value.dtype not in FLOATS
    return op.Identity(value) if tracked else op.StopGradient(value)


class _Recording(Mode):
    def __init__(self, recorder: EagerRecorder) -> None:
        self._recorder, self._read = recorder, recorder.read
        self._laid_out_by: dict[Writes, list[Tensor]] = {}
        """By storage, the tensors whose layouts have decided what shares it."""

    def local(self, x: Tensor) -> Tensor:
        if x._alias is not None:
            return x
        stand_in: Tensor = self._recorder.state_of(x).stand_in
        return stand_in

    def literal(self, array: NDArray) -> Tensor:
        return _holding(op.Identity(constant(array.copy())))

    def elements(self, x: Tensor) -> NDArray:
        return self._recorder.elements(x).copy()

    def item(self, x: Tensor) -> Any:
        return self._recorder.scalar(x)

    def viewed_or_copied(self, x: Tensor, y: Tensor) -> Tensor:
        """Which it is depends on the sizes, but shows only if one of the two is written to."""
        if x._viewed is not None:
            for storage in (x._writes, y._writes):
                self._laid_out_by.setdefault(storage, []).append(x)
        return y

    def compute(self, label: str, body: Body, tensors: Sequence[Tensor]) -> Gradients:
        self._recorder.locate()
        tensors = [self.local(x) for x in tensors]
        outputs = body([self._read(x) for x in tensors], settled)
        if self._recorder.builder.named_sizes:
            self._recorder.watcher.builtins = _FOR_FREE_NUMBERS
        return self._tracked([_holding(_own(y)) if y else None for y in outputs], tensors)

    def view(self, label: str, body: Body, x: Tensor) -> Sequence[Tensor]:
        def pick(i: int, whole: Value) -> Any:
            return body([whole], settled)[i]

        self._recorder.locate()
        values, in_this_call = body([self._read(x)], settled), partial(body, size=example)
        with interpreting(Tape()):
            results = views_of(x, in_this_call, in_this_call([Array(x._array)]))
        for i, (y, value) in enumerate(zip(results, values, strict=True)):
            assert value
            y._alias = Alias(_own(value), x._alias, partial(pick, i), not grad_enabled.get())
        self._tracked(results, [x])
        return results

    def select(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        pick = partial(lambda at, whole: op.Gather(whole, at, axis=dim), self._read(index.long()))
        y = x.select(dim, 0)  # which has the layout of them all
        parent = self._recorder.alias_of(x)
        y._alias = Alias(_own(pick(parent.read())), parent, pick, not grad_enabled.get())
        return y

    def _tracked(self, results: Gradients, inputs: Sequence[Tensor]) -> Gradients:
        node = CompiledBackward(()) if edges_of(inputs) else None
        for i, y in enumerate(results):
            if y is not None and y.is_floating_point():
                y._node, y._output = node, i
        return results

    def detach(self, x: Tensor) -> Tensor:
        twin = x._twin(Tensor)
        twin._alias = Alias(op.StopGradient(self._read(x)), x._alias, detached=True)
        return twin

    def snapshot(self, x: Tensor) -> Tensor:
        return x

    def store(self, x: Tensor, new: Tensor) -> None:
        for decisive in self._laid_out_by.pop(x._writes, ()):
            decisive._fix_layout()
        value = op.Identity(self._read(new).cast(x._array.dtype))
        self._recorder.alias_of(x).write(value, with_gradient=grad_enabled.get())

    def replace_data(self, x: Tensor, new: Tensor) -> None:
        if (x.shape, x.dtype) != (new.shape, new.dtype):
            raise Error("Replacing a tensor's data in `forward` must keep its shape and type.")
        self._recorder.alias_of(x).write(self._read(new), with_gradient=False)

    def flag_changed(self, x: Tensor) -> None:
        """Only later uses count towards the gradient, so they get a value of their own."""
        alias = self._recorder.alias_of(x)
        alias.value = (op.Identity if x.requires_grad else op.StopGradient)(alias.read())
        self.keeps_gradient(x)

    def keeps_gradient(self, x: Tensor) -> None:
        self._recorder.keepers.append(x)

    def gradient_of(self, x: Tensor) -> Tensor | None:
        leaves = self._recorder.leaves
        return leaves.get(x) if leaves else super().gradient_of(x)

    def set_gradient(self, x: Tensor, gradient: Tensor | None) -> None:
        leaves = self._recorder.leaves
        (leaves.set if leaves else super().set_gradient)(x, gradient)

    def hooks_of(self, x: Tensor) -> Hooks:
        return self._recorder.hooks.setdefault(self._read(x), {})

    def start_function(self, inputs: Sequence[Tensor]) -> list[Value]:
        return [self._read(x) for x in inputs]

    def finish_function(self, ctx: FunctionCtx, started: Any, outputs: dict[int, Tensor]) -> None:
        def backward(gradients: Inputs) -> Inputs:
            given = dict(zip(outputs, gradients, strict=True))
            incoming = [
                self._recorder.stand_in(g) if (g := given.get(i)) else None
                for i in range(ctx._output_count)
            ]
            with self._recorder.watcher.running(True):
                outgoing = ctx._run(incoming, [edge is not None for edge in ctx._edges])
            return [None if g is None else self._read(g) for g in outgoing]

        self._recorder.locate()
        values = [self._read(y) for y in outputs.values()]
        marked = apply("CustomGradient", *values, *started, results=len(values), backward=backward)
        for y, value in zip(outputs.values(), marked, strict=True):
            if any(y is x for x in ctx._dirty):
                self._recorder.alias_of(y).write(value)
            else:
                self._recorder.alias_of(y).value = value

    def truth(self, x: Tensor) -> bool:
        return self._recorder.truth(x)

    def expect(self, condition: Tensor, complaint: str) -> None:
        self._recorder.expect(condition.all(), True, complaint)

    def note_strides(self) -> None:
        self._recorder.reads_offsets = True

    def gradients(
        self,
        seeds: Sequence[tuple[Tensor, Tensor]],
        inputs: Sequence[Tensor] | None,
        accumulating: bool,
        retain_graph: bool,
        create_graph: bool,
    ) -> Gradients:
        self._recorder.locate()
        values = [(self._read(y), self._read(g)) for y, g in seeds]
        if accumulating and (leaves := self._recorder.leaves):
            targets = None if inputs is None else list(map(self.local, inputs))
            leaves.backward(values, targets, retain_graph, create_graph)
            return []
        if accumulating or inputs is None:
            raise Error(
                "backward() cannot be called explicitly in `forward`: trainingModel adds the "
                "backward pass. For a gradient inside `forward`, use autograd.grad."
            )
        wrt = [self._read(x) for x in inputs]
        found = self._recorder.gradients(values, wrt, create_graph)
        with Switch(grad_enabled, create_graph):
            return [self._recorder.stand_in(_own(found[x])) if x in found else None for x in wrt]
