"""The dispatch mode, which turns each ATen operator into nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.types import numpy_type, to_numpy
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Value, constant, op, zeros_like
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.functions.registry import FUNCTIONS, Function

if TYPE_CHECKING:
    from tilegrad_compiler.capture.pytorch.recorder import TorchRecorder

aten = torch.ops.aten
Keywords = dict[str, Any]

_PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})
_DETACH = Function(op.Identity, ())


class LoweringMode(private.TorchDispatchMode):
    def __init__(self, recorder: TorchRecorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Keywords | None = None
    ) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        if recorder.is_paused or func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        with private.without_function_modes():
            recorder.locate()
            if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
                return self._literal(args[0])
            args, kwargs = recorder.faked(args), recorder.faked(kwargs)
            if func is aten._local_scalar_dense.default:
                return recorder.elements(args[0]).item()
            return self._lower(func, args, kwargs)

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, private.FakeTensor):
            return tensor
        numpy_type(tensor.dtype)
        with private.without_dispatch_modes():
            data = to_numpy(tensor).copy()
        return self.recorder.stand_in(op.Identity(constant(data)))

    def _lower(self, func: private.OpOverload, args: Sequence[Any], kwargs: Keywords) -> Any:
        name, overload = private.names_of(func)
        written = private.written_arguments(func)
        plain = name.removesuffix("_") if written else name
        function = FUNCTIONS.get(f"{plain}.{overload}") or FUNCTIONS.get(plain)
        function = _DETACH if plain == "detach" else function
        label = func.name()
        if function is None or len(written) > 1:
            return self._refuse(label, partial(func, *args, **kwargs))
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return self._view(func, function, args, kwargs, detached=plain == "detach")
        if not written:
            return self.record(label, function, args, kwargs, partial(func, *args, **kwargs))
        inputs = {key: value for key, value in kwargs.items() if key not in written}
        target = kwargs.get(written[0]) if written[0] in kwargs else args[0]
        return self.record(label, function, args, inputs, partial(func, *args, **kwargs), target)

    def record(
        self,
        label: str,
        function: Function,
        args: Sequence[Any],
        kwargs: Keywords,
        run_on_fakes: Callable[[], Any],
        target: torch.Tensor | None = None,
    ) -> Any:
        """Appends a function's nodes. Its result goes to new fakes, or is written to `target`."""
        recorder = self.recorder
        try:
            lowered = function.body(*self._converted(args), **self._keywords(kwargs))
        except UnsupportedError as error:
            return self._refuse(f"{label}: {error.message}", run_on_fakes)
        except Error:
            run_on_fakes()  # PyTorch's own complaint is the one that users know
            raise
        result, values = run_on_fakes(), _listed(lowered)
        if target is not None:
            self._write(target, values[0].cast(numpy_type(target.dtype)))
            return result
        if function.writes:
            values, updates = values[: -len(function.writes)], values[-len(function.writes) :]
            for position, new in zip(function.writes, updates, strict=True):
                if new is not None:
                    recorder.alias_of(args[position]).write(new, with_gradient=False)
        for fake, value in zip(_listed(result), values, strict=True):
            if value is not None and not any(fake is x for x in args):
                recorder.bind(fake, Alias(self._own(label, value, fake)))
        return result

    def _view(
        self,
        func: private.OpOverload,
        function: Function,
        args: Sequence[Any],
        kwargs: Keywords,
        detached: bool,
    ) -> Any:
        parent = self.recorder.alias_of(args[0])
        rest, keywords = self._converted(args[1:]), self._keywords(kwargs)

        def views(whole: Value) -> list[Value]:
            return _listed(function.body(whole, *rest, **keywords))

        result = func(*args, **kwargs)
        detached = detached or not torch.is_grad_enabled()
        for i, (fake, value) in enumerate(zip(_listed(result), views(parent.read()), strict=True)):
            value = self._own(func.name(), op.StopGradient(value) if detached else value, fake)
            view = partial(lambda i, whole: views(whole)[i], i)
            self.recorder.bind(fake, Alias(value, parent, view, detached))
        return result

    def _write(self, target: torch.Tensor, value: Value) -> None:
        alias = self.recorder.alias_of(target)
        if alias.value.shape != value.shape:  # an `out=` tensor was resized
            self.recorder.bind(target, Alias(self._own("out=", value, target)))
        else:
            alias.write(op.Identity(value), with_gradient=torch.is_grad_enabled())

    def _own(self, label: str, value: Value, fake: torch.Tensor) -> Value:
        """A value that no other tensor holds, so that a hook on it sees its uses alone."""
        if value.shape != fake.shape:
            raise Error(f"{label} should give {tuple(fake.shape)}, but tilegrad's gives {value}.")
        value = value.cast(numpy_type(fake.dtype))
        tracked = torch.is_grad_enabled() or value.dtype not in FLOATS
        return op.Identity(value) if tracked else op.StopGradient(value)

    def _refuse(self, what: str, run_on_fakes: Callable[[], Any]) -> Any:
        """Goes on with placeholders where it can, so that one error lists all that is missing."""
        recorder = self.recorder
        recorder.unsupported.setdefault(what, str(recorder.builder.origin))
        try:
            result = run_on_fakes()
            for fake in _listed(result):
                if isinstance(fake, torch.Tensor):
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
        return self.recorder.read(node) if isinstance(node, torch.Tensor) else node

    def _keywords(self, kwargs: Keywords) -> Keywords:
        given = {k: v for k, v in kwargs.items() if k not in _PLACEMENT and v is not None}
        return {key: self._converted(value) for key, value in given.items()}


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]
