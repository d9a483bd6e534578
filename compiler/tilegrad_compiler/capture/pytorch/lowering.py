"""The dispatch mode, which turns each ATen operator into nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.autodiff.walk import Tape
from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.complex_numbers import has_complex, on_pairs
from tilegrad_compiler.capture.pytorch.decompositions import (
    USER_DEFINED,
    decomposition_of,
    functional_form,
)
from tilegrad_compiler.capture.pytorch.host_operators import call_pytorch, runs_on_host
from tilegrad_compiler.capture.pytorch.layouts import fake_results, laid_out_like
from tilegrad_compiler.capture.pytorch.numbers import dim_of, with_plain_numbers
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import Twins, computed_from, is_symbolic, unrecorded
from tilegrad_compiler.capture.pytorch.types import numpy_type, to_numpy
from tilegrad_compiler.capture.pytorch.views import bits_of, layouts_of_views, view_of, viewed
from tilegrad_compiler.capture.trees import flatten, unflatten
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.shapes import agree, fixed_shape
from tilegrad_compiler.core.values import (
    RunTimeFloat,
    Value,
    constant,
    interpreting,
    op,
    zeros_like,
)
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.functions.registry import Function, function_for

aten = torch.ops.aten
Keywords = dict[str, Any]

_PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})
_METADATA = (
    torch.ops.prim.device,
    aten.is_same_size,
    aten._assert_tensor_metadata,
    aten._has_same_storage_numel,
)

_IN_TYPE_OF_OUT = {aten.cumprod, aten.cumsum, aten.mean, aten.nansum, aten.prod, aten.sum}
"""They convert their input to the type of `out`, and not only their result."""


@dataclass
class Call:
    """One use of an operator. `fake` gives its results' shapes, and PyTorch's own complaints."""

    label: str
    args: Sequence[Any]
    kwargs: Keywords
    fake: Callable[[], Any]
    targets: Sequence[Tensor] = ()
    """The tensors that the results are written to, if any."""
    twins: Twins | None = None
    """If it has symbols: what `fake` works on."""
    is_unseen: bool = False
    """Whether autograd has yet to be told that the results come from the arguments."""


class LoweringMode(private.TorchDispatchMode):
    def __init__(self, recorder: StandIns) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder
        self._decomposing: list[str] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Keywords | None = None
    ) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        if recorder.is_paused or func.namespace == "profiler":
            if recorder.has_symbols and is_symbolic(args) and func.overloadpacket not in _METADATA:
                return unrecorded(func, args, kwargs)
            return fake_results(func, args, kwargs)
        if func.overloadpacket in _METADATA:
            return _metadata(func, recorder.faked(args), kwargs)
        with private.without_function_modes(), recorder.watcher.running(False):
            if not self._decomposing:
                recorder.locate()
            if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
                return self._literal(args[0])
            args, kwargs = recorder.faked(args), recorder.faked(kwargs)
            if func is aten._local_scalar_dense.default:
                return recorder.scalar(args[0])
            if func.overloadpacket is aten._assert_async:
                return recorder.expect(args[0], True, *args[1:])
            if func is aten._linalg_check_errors.default:  # our solvers check for themselves
                return None
            if func is aten._efficientzerotensor.default:  # a tangent that fake tensors mistake
                func = aten.zeros.default
            return self._lower(func, args, kwargs)

    def _literal(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, private.FakeTensor):
            return tensor
        numpy_type(tensor.dtype)
        with private.without_dispatch_modes():
            is_borrowed = not tensor.untyped_storage().resizable()
            data = (array := to_numpy(tensor)).copy()
        fake = self.recorder.stand_in(op.Identity(constant(data)))
        if is_borrowed:
            with self.recorder.paused():
                self.recorder.bind(laid_out := laid_out_like(tensor), self.recorder.alias_of(fake))
            self.recorder.share(fake := laid_out, array)
        return fake

    def _lower(self, func: private.OpOverload, args: Sequence[Any], kwargs: Keywords) -> Any:
        label, written = func.name(), private.written_arguments(func)
        call = Call(label, args, kwargs, partial(fake_results, func, args, kwargs))
        if self.recorder.has_symbols and is_symbolic((args, kwargs)):
            twins = call.twins = Twins()
            call.fake = lambda: fake_results(func, twins.of(args), twins.of(kwargs))
        function = function_for(*private.names_of(func))
        if has_complex(func, args):
            return self._complex(func, call)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            if private.is_composite(func):  # inside a decomposition, where autograd is not
                with self:
                    return func.decompose(*args, **kwargs)
            return self._view(func, function, call)
        if written and not (function and function.writes):
            call.targets = [kwargs[name] for name in written if name in kwargs] or args[:1]
            call.kwargs = {key: value for key, value in kwargs.items() if key not in written}
            if func.overloadpacket in _IN_TYPE_OF_OUT and not kwargs.get("dtype"):
                call.kwargs["dtype"] = call.targets[0].dtype
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and (drawn := self.recorder.chance.drawn(func, args, kwargs)):
            return self._deliver(call, [drawn])
        if label in USER_DEFINED:
            self.recorder.watcher.add_root(USER_DEFINED[label], label)
            with self.recorder.watcher.running(True):
                return self._decomposed(USER_DEFINED[label], call)
        if runs_on_host(func):
            return self._on_host(func, call)
        if function and function.accepts(call.args, self._relevant(call.kwargs)):
            return self.record(function, call)
        if written and len(written) != sum(isinstance(x, Tensor) for x in call.targets):
            return self._refuse(call)
        return self._decomposed(functional_form(func) if written else decomposition_of(func), call)

    def record(self, function: Function, call: Call) -> Any:
        """Appends a function's nodes."""
        try:
            lowered = self._applied(function, call)
        except UnsupportedError as error:
            return self._refuse(call, error.message)
        except Error:
            self._fake_results(call, [])  # PyTorch's own complaint is the one that users know
            raise
        values = _listed(lowered)
        if function.writes:
            values, updates = values[: -len(function.writes)], values[-len(function.writes) :]
            for position, new in zip(function.writes, updates, strict=True):
                if new is not None:
                    self.recorder.alias_of(call.args[position]).write(new, with_gradient=False)
        return self._deliver(call, values)

    def _applied(self, function: Function, call: Call) -> Any:
        try:
            return function.body(*self._converted(call.args), **self._keywords(call.kwargs))
        except TypeError:  # it may need a float's value
            if not any(isinstance(x, torch.SymFloat) for x in (*call.args, *call.kwargs.values())):
                raise
        args, kwargs = with_plain_numbers((call.args, call.kwargs), (torch.SymFloat,))
        return function.body(*self._converted(args), **self._keywords(kwargs))

    def _decomposed(self, code: Callable[..., Any] | None, call: Call) -> Any:
        if code is None or call.label in self._decomposing:
            return self._refuse(call)
        self._decomposing.append(call.label)
        try:
            with self:
                result = code(*call.args, **call.kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            return self._refuse(call)
        if not isinstance(result, (Tensor, tuple, list)):
            return result
        return self._deliver(
            call, [y if y is None else self.recorder.read(y) for y in _listed(result)]
        )

    def _complex(self, func: private.OpOverload, call: Call) -> Any:
        expected = call.fake()  # PyTorch's own complaints come first
        try:
            with self:
                result = on_pairs(self.recorder, func, call.args, self._relevant(call.kwargs))
            if result.dtype == expected.dtype:
                return result
            raise UnsupportedError("on complex numbers of mixed precision")
        except UnsupportedError as error:
            return self._refuse(call, error.message)

    def _on_host(self, func: private.OpOverload, call: Call) -> Any:
        tensors: list[Tensor] = []
        tree = flatten(with_plain_numbers((call.args, call.kwargs)), Tensor, tensors)

        def run(*inputs: Tensor) -> list[Tensor]:
            args, kwargs = unflatten(tree, iter(inputs))
            return _listed(func(*args, **kwargs))

        try:
            types = list(
                map(self.recorder.type_of, _listed(self._host_results(func, call, tensors)))
            )
        except (RuntimeError, AttributeError) as error:
            advice = "it needs a fake implementation that gives tensors of fixed shapes"
            return self._refuse(call, f"{advice} ({str(error).partition('.')[0]})")
        inputs = [self.recorder.read(x) for x in tensors] or [constant(0)]
        function = run if tensors else lambda _: run()
        return self._deliver(call, call_pytorch(call.label, function, inputs, types))

    def _host_results(self, func: private.OpOverload, call: Call, tensors: list[Tensor]) -> Any:
        """A user's fake implementation can work on symbols. PyTorch's sees only the example."""
        if call.twins and (fake := private.registered_fake(func)):
            call.fake()
            with self:
                return fake(*call.args, **call.kwargs)
        for x in tensors:
            fixed_shape(self.recorder.type_of(x).shape)
        return call.fake()

    def _fake_results(self, call: Call, values: Sequence[Value | None]) -> Any:
        try:
            result = call.fake()
        except private.SHAPE_UNKNOWN:
            fakes = [value and self.recorder.stand_in(value) for value in values]
            return fakes[0] if len(fakes) == 1 else tuple(fakes)
        if not (call.twins and values):
            return result
        fakes = [call.twins.back(*pair) for pair in zip_longest(_listed(result), values)]
        if call.is_unseen and not any(y is x for y in fakes for x in call.args):
            self.recorder.each_tensor((call.args, call.kwargs), (inputs := list[Tensor]()).append)
            fakes = list(computed_from(inputs, fakes))
        return _in_form_of(result, fakes)

    def _deliver(self, call: Call, values: Sequence[Value | None]) -> Any:
        """Hands results to new fake tensors, or writes them to the call's targets."""
        result = self._fake_results(call, values)
        for target, value in zip(call.targets, values, strict=False):
            assert value is not None
            self._write(target, value.cast(numpy_type(target.dtype)))
        for fake, value in zip(_listed(result), values, strict=True) if not call.targets else ():
            if (
                fake is not None and self.recorder.type_of(fake).size == 0
            ):  # such as statistics that were not taken
                value = (
                    value if value and value.size == 0 else zeros_like(self.recorder.type_of(fake))
                )
            if fake is not None and value is not None and not any(fake is x for x in call.args):
                self.recorder.bind(fake, Alias(self._own(call.label, value, fake)))
        return result

    def _view(self, func: private.OpOverload, function: Function | None, call: Call) -> Any:
        parent = self.recorder.alias_of(call.args[0])
        if func is aten.view.dtype:
            fixed_shape(parent.value.shape)
            self.recorder.bind(bits := call.fake(), bits_of(parent, self.recorder.type_of(bits)))
            return bits
        try:
            rest, keywords = self._converted(call.args[1:]), self._keywords(call.kwargs)
            view = view_of(self.recorder, func, function, call.args[0], rest, keywords)
        except UnsupportedError as error:
            return self._refuse(call, error.message)
        result = call.fake()
        whole = parent.read()
        with interpreting(tape := Tape()):
            values = _listed(view(whole))
        if call.twins:
            layouts = layouts_of_views(func, call.args, whole, tape.steps, values)
            result = _in_form_of(result, viewed(func, call.args[0], layouts))
        detached = func.overloadpacket in (aten.detach, aten.detach_) or not torch.is_grad_enabled()
        pairs = zip(_listed(result), values, strict=True)
        for i, (fake, value) in enumerate(pairs):
            value = self._own(call.label, op.StopGradient(value) if detached else value, fake)
            one_view = partial(lambda i, whole: _listed(view(whole))[i], i)
            self.recorder.bind(fake, Alias(value, parent, one_view, detached))
        return result

    def _write(self, target: Tensor, value: Value) -> None:
        alias = self.recorder.alias_of(target)
        if not agree(alias.value.shape, value.shape):  # an `out=` tensor was resized
            self.recorder.bind(target, Alias(self._own("out=", value, target)))
        else:
            alias.write(op.Identity(value), with_gradient=torch.is_grad_enabled())
            self.recorder.follow_arrays(alias.root)

    def _own(self, label: str, value: Value, fake: Tensor) -> Value:
        """A value that no other tensor holds, so that a hook on it sees its uses alone."""
        if not agree(value.shape, tuple(map(dim_of, fake.shape))):
            raise Error(f"{label} should give {tuple(fake.shape)}, but tilegrad's gives {value}.")
        value = value.cast(numpy_type(fake.dtype))
        tracked = torch.is_grad_enabled() or value.dtype not in FLOATS
        return op.Identity(value) if tracked else op.StopGradient(value)

    def _refuse(self, call: Call, reason: str = "") -> Any:
        """Goes on with placeholders where it can, so that one error lists all that is missing."""
        recorder, outermost = self.recorder, (*self._decomposing, call.label)[0]
        what = f"{outermost}: {reason}" if reason else outermost
        recorder.unsupported.setdefault(what, str(recorder.builder.origin))
        try:
            result = call.fake()
            for fake in _listed(result):
                if isinstance(fake, Tensor):
                    recorder.bind(fake, Alias(zeros_like(recorder.type_of(fake))))
        except RuntimeError as error:
            raise UnsupportedError(what) from error
        return result

    def _converted(self, node: Any) -> Any:
        if isinstance(node, torch.dtype):
            return numpy_type(node)
        if isinstance(node, (tuple, list)):
            return [self._converted(item) for item in node]
        if isinstance(node, (complex, torch.Generator)):
            raise UnsupportedError(f"an argument of type {type(node).__name__}")
        if isinstance(node, torch.SymInt):
            return dim_of(node)
        if isinstance(node, torch.SymBool):
            return bool(node)
        if isinstance(node, torch.SymFloat):
            return RunTimeFloat(self.recorder.read(node))
        return self.recorder.read(node) if isinstance(node, Tensor) else node

    def _relevant(self, kwargs: Keywords) -> Keywords:
        return {key: x for key, x in kwargs.items() if key not in _PLACEMENT and x is not None}

    def _keywords(self, kwargs: Keywords) -> Keywords:
        return {key: self._converted(value) for key, value in self._relevant(kwargs).items()}


def _metadata(func: private.OpOverload, args: Sequence[Any], kwargs: Keywords) -> Any:
    if func.overloadpacket is aten.is_same_size:
        return args[0].shape == args[1].shape
    if func.overloadpacket is torch.ops.prim.device or not is_symbolic(args):
        return func(*args, **kwargs)
    return func(*Twins().of(args), **kwargs)


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _in_form_of(result: Any, items: Sequence[Any]) -> Any:
    return type(result)(items) if isinstance(result, (tuple, list)) else items[0]
