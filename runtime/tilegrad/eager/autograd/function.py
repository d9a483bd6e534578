"""Functions with a backward pass of the user's own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from tilegrad.eager._core.computing import edges_of, mode
from tilegrad.eager._core.context import grad_enabled, no_grad
from tilegrad.eager._core.dispatch import aten, call, check_writable
from tilegrad.eager._core.nodes import Edge, Gradients, Node, freed, overwritten
from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.autodiff.walk import sum_to
from tilegrad_compiler.core.shapes import agree
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error, InvalidTypeError, MissingMethodError
from tilegrad_compiler.operators.table import are_alike

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class _Saved(NamedTuple):
    tensor: Tensor
    version: int
    output: int | None
    """An output is kept without its history, which leads back here and would make a cycle."""


def _type_of(x: Any) -> Value | None:
    return x._type if isinstance(x, Tensor) else None


class FunctionCtx(Node):
    """The `ctx` of one call, which is also the `grad_fn` of its outputs."""

    _function: ClassVar[type[Function]]
    _hooks_compile = True

    def __init__(self, edges: Sequence[Edge | None], args: Sequence[Any]) -> None:
        super().__init__(edges)
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        self._input_types = [_type_of(x) for x in args]
        self._output_types: list[Value | None] = []
        self._to_save: Sequence[Tensor | None] = ()
        self._saved: Sequence[_Saved | None] | None = ()
        self._dirty: Sequence[Tensor] = ()
        self._constant: Sequence[Tensor] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors as `saved_tensors`. Writing to one before then is an error."""
        if not all(isinstance(x, Tensor | None) for x in tensors):
            raise InvalidTypeError(
                "save_for_backward takes tensors. Keep the rest as attributes of ctx."
            )
        self._to_save = tensors

    def mark_dirty(self, *args: Tensor) -> None:
        """Names the inputs that `forward` writes in place. It must return them too."""
        self._dirty = args

    def mark_non_differentiable(self, *args: Tensor) -> None:
        """Names the outputs through which no gradient flows."""
        self._constant = args

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None rather than zeros for an unused output."""
        self._materializes = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        if self._saved is None:
            raise freed()
        return tuple(saved and self._restored(*saved) for saved in self._saved)

    def _restored(self, x: Tensor, version: int, output: int | None) -> Tensor:
        if x._version != version:
            raise overwritten(self, x._array, x._version, version)
        if output is not None:
            x = x._twin(Tensor)
            x._node, x._output = self, output
        return x

    def _adopt(self, inputs: Sequence[Tensor], outputs: list[Any], started: Any) -> None:
        """Gives the outputs their history. Those that have another already are replaced."""
        if not all(_among(x, outputs) for x in self._dirty):
            raise Error("A tensor that is marked dirty must be an output of the Function.")
        self._output_count, self._output_types = len(outputs), [_type_of(y) for y in outputs]
        tracked: dict[int, Tensor] = {}
        for i, y in enumerate(outputs):
            if not isinstance(y, Tensor):
                continue
            if _among(y, self._constant) or not y.is_floating_point():
                outputs[i] = y.detach() if y.requires_grad else y
            elif _among(y, self._dirty):
                check_writable(y, tracked=True)
                y._writes.count += 1
                y._rewrite_history((self, i))
                tracked[i] = y
            else:
                is_repeat = _among(y, list(tracked.values()))
                y = y if is_repeat else _without_history(mode().local(y), inputs)
                outputs[i] = tracked[i] = y
                y._set_history(self, i)
        if tracked:
            mode().finish_function(self, started, tracked)
        numbers = {id(y): i for i, y in tracked.items()}
        self._saved = [None if x is None else _saving(x, numbers.get(id(x))) for x in self._to_save]
        self._to_save = self._dirty = self._constant = ()

    def _pull_back(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        incoming = [
            aten("zeros", y.shape, y.dtype) if g is None and y and self._materializes else g
            for g, y in zip(gradients, self._output_types, strict=True)
        ]
        returned = self._function.backward(self, *incoming)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        count = len(self._input_types)
        if len(results) < count or any(g is not None for g in results[count:]):
            raise Error(
                f"function {self.name()} returned an incorrect number of gradients (expected "
                f"{count}, got {len(results)}). Return one for each input of forward, or None."
            )
        pairs = list(zip(results, self._input_types, strict=False))
        if any(g is not None and x is None for g, x in pairs):
            raise Error(f"{self.name()} returned a gradient for an input that is not a tensor.")
        wanted = iter(needed)
        return [self._fitted(g, x) if next(wanted) else None for g, x in pairs if x]

    def _fitted(self, g: Any, x: Value) -> Tensor | None:
        if not isinstance(g, Tensor | None):
            raise InvalidTypeError(f"{self.name()} returned a {type(g).__name__} as a gradient.")
        if g is not None and not are_alike([g._type], [x]):
            sizes = zip(reversed(g._type.shape), reversed(x.shape), strict=False)
            if g.ndim < x.ndim or any(
                wanted != 1 and not agree(wanted, given) for given, wanted in sizes
            ):
                raise Error(f"{self.name()} returned a gradient of {_type_of(g)} for a {x}.")
            g = call("sum_to", lambda g: sum_to(g.cast(x.dtype), x, self.name()), g)[0]
        return g if g is None else mode().local(g)

    def _release(self) -> None:
        self._saved = None if self._saved else self._saved


def _among(x: Tensor, others: Sequence[Any]) -> bool:
    return any(x is other for other in others)


def _saving(x: Tensor, output: int | None) -> _Saved:
    return _Saved(x if output is None else x._twin(Tensor), x._version, output)


def _without_history(y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """An output that shares storage with an input stays a view, which refuses tracked writes."""
    if any(y._writes is x._writes for x in inputs):
        with no_grad():
            return y.view_as(y)
    y = y.detach() if y.requires_grad else y
    y._viewed, y._is_opaque = None, False
    return y


class Function:
    """Subclasses define the static methods `forward` and `backward`, and are called by `apply`."""

    _context_type: ClassVar[type[FunctionCtx]]

    def __init_subclass__(cls) -> None:
        cls._context_type = type(f"{cls.__name__}Backward", (FunctionCtx,), {"_function": cls})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("A Function is not called on an instance. Use its static method `apply`.")

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Computes the outputs from `ctx` and the inputs, under `no_grad`."""
        raise MissingMethodError("A Function must define forward.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """If this is defined, it fills `ctx`, and `forward` takes none."""

    @staticmethod
    def backward(*args: Any, **kwargs: Any) -> Any:
        """Takes `ctx` and each output's gradient, and gives one for each input, or None."""
        raise MissingMethodError("A Function must define backward to be differentiated.")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`, and makes `backward` the gradient of its outputs."""
        here, has_setup = mode(), cls.setup_context is not Function.setup_context
        args = cls._in_order(args, kwargs, has_setup)
        args = tuple(here.local(x) if isinstance(x, Tensor) else x for x in args)
        inputs = [x for x in args if isinstance(x, Tensor)]
        ctx = cls._context_type(edges_of(inputs), args)
        started = here.start_function(inputs)
        with no_grad():
            result = cls.forward(*args) if has_setup else cls.forward(ctx, *args)
            cls.setup_context(ctx, args, result)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if ctx._edges:
            ctx._adopt(inputs, outputs, started)
        else:
            outputs = [
                y.detach() if isinstance(y, Tensor) and not _among(y, ctx._dirty) else y
                for y in outputs
            ]
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    @classmethod
    def _in_order(cls, args: Any, kwargs: dict[str, Any], has_setup: bool) -> tuple[Any, ...]:
        """The arguments by position, which is how `backward` returns their gradients."""
        if not kwargs and not has_setup:
            return tuple(args)
        context = [] if has_setup else [None]
        bound = inspect.signature(cls.forward).bind(*context, *args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise InvalidTypeError(f"{cls.__name__}.forward may not have keyword-only parameters.")
        return bound.args[len(context) :]


class _Refusal(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, results: Sequence[Any], *sources: Any) -> Any:
        return tuple(y.detach() if isinstance(y, Tensor) else y for y in results)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Any) -> Any:
        raise Error(
            "trying to differentiate twice a function that was marked with @once_differentiable"
        )


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` that autograd cannot follow. Differentiating it is an error."""

    @functools.wraps(fn)
    def backward(ctx: FunctionCtx, *gradients: Any) -> Any:
        with no_grad():
            results = fn(ctx, *gradients)
        if not grad_enabled.get():
            return results
        results = results if isinstance(results, tuple) else (results,)
        return _Refusal.apply(results, *gradients, *ctx.saved_tensors)

    return backward
