"""Applies the compiler's functions to tensors: as new tensors, as views, or in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tilegrad.eager._core.computing import Body, mode
from tilegrad.eager._core.context import grad_enabled, timer
from tilegrad.eager._core.numbers import FreeFloat, converted
from tilegrad.eager._core.refusals import (
    check_factors,
    check_operands,
    foreign_tensor,
    unfit_arguments,
)
from tilegrad.eager._core.strides import is_expanded
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._core.types import Defaults, as_dtype
from tilegrad_compiler.core.dtypes import category
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import Inputs, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.functions.registry import FUNCTIONS


def aten(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """The first result of the function with that ATen name."""
    result: Tensor = call(name, FUNCTIONS[name].body, *args, **kwargs)[0]
    return result


def aten_all(name: str, /, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    return call(name, FUNCTIONS[name].body, *args, **kwargs)


def call(label: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sequence[Any]:
    """Applies a function of values. Tensors are positional arguments, or in lists that are."""
    tensors: list[Tensor] = []
    operands = [_noted(argument, tensors) for argument in args]
    body = _body(function, operands, kwargs)
    check_operands(label, tensors)
    try:
        with _timed(label):
            results = mode().compute(label, body, tensors)
    except Error:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise unfit_arguments(label, operands, error) from error
    check_factors(label, operands, results[0])
    return results


_UNTIMED = nullcontext()


def _timed(label: str) -> Any:
    return timed(f"aten::{label.partition('.')[0]}") if (timed := timer.get()) else _UNTIMED


def _noted(argument: Any, tensors: list[Tensor]) -> Any:
    if isinstance(argument, Tensor):
        tensors.append(argument)
    elif _holds_floats(argument):  # so it is no size, and must take part in type promotion
        return _noted(np.array(argument, Defaults.float_type), tensors)
    elif type(argument) is list:
        return [_noted(item, tensors) for item in argument]
    elif isinstance(argument, np.generic):
        return argument.item()
    elif isinstance(argument, np.ndarray):
        return _noted(mode().literal(argument.astype(as_dtype(argument.dtype)._numpy)), tensors)
    elif hasattr(argument, "__dlpack__"):
        raise foreign_tensor(argument)
    return argument


def _holds_floats(argument: Any) -> bool:
    return type(argument) in (list, tuple) and any(
        isinstance(item, (float, FreeFloat)) or _holds_floats(item) for item in argument
    )


def _filled(argument: Any, values: Iterator[Value]) -> Any:
    if isinstance(argument, Tensor):
        return next(values)
    return [_filled(item, values) for item in argument] if type(argument) is list else argument


def _body(function: Callable[..., Any], operands: list[Any], kwargs: dict[str, Any]) -> Body:
    def body(values: Sequence[Value], size: Callable[[Dim], Dim] | None = None) -> Inputs:
        args, keywords = _filled(operands, iter(values)), kwargs
        if size:
            args = converted(args, size)
            keywords = {name: converted(x, size) for name, x in kwargs.items()}
        result = function(*args, **keywords)
        return (result,) if isinstance(result, Value) else result

    return body


def views(label: str, function: Callable[..., Any], x: Tensor, *args: Any) -> Sequence[Tensor]:
    """Applies a function that only picks and rearranges elements. The results share storage."""
    x = mode().local(x)
    body = _body(function, [x, *args], {})
    with _timed(label):
        results = mode().view(label, body, x)
    base = x._base
    for y in results:
        y._writes, y._viewed, y._viewed_at = x._writes, x if base is None else base, x._version
        y._is_opaque = x._is_opaque or not grad_enabled.get()
    return results


def view(name: str, x: Tensor, *args: Any) -> Tensor:
    return views(name, FUNCTIONS[name].body, x, *args)[0]


def in_place(function: Callable[..., Tensor], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Writes `function(x, ...)` into `x`."""
    here = mode()
    target = here.local(x)
    operands = (*args, *kwargs.values())
    tracked = grad_enabled.get() and (
        target.requires_grad or any(isinstance(a, Tensor) and a.requires_grad for a in operands)
    )
    check_writable(target, tracked)
    old = target
    if tracked:  # the backward step may need the elements that are about to be overwritten

        def kept(a: Any) -> Any:
            return here.snapshot(a) if isinstance(a, Tensor) and a._writes is target._writes else a

        old, args = kept(target), tuple(map(kept, args))
        kwargs = {name: kept(a) for name, a in kwargs.items()}
    new = function(old, *args, **kwargs)
    if new.shape != target.shape:
        raise Error(
            f"output with shape {list(x.shape)} doesn't match the broadcast shape {list(new.shape)}"
        )
    if category(new._array.dtype) > category(target._array.dtype):
        raise Error(f"result type {new.dtype} can't be cast to the desired output type {x.dtype}")
    if tracked and (new.dtype is not x.dtype or not new.requires_grad):
        new = aten("copy", old, new)
    edge = new._edge() if tracked else None
    here.store(target, new)
    target._writes.count += 1
    if edge:
        target._rewrite_history(edge)
    return x


def check_writable(x: Tensor, tracked: bool) -> None:
    """`tracked` says that the write is to be part of the autograd graph."""
    if not x._array.flags.writeable:
        raise Error("This tensor shares a numpy array that is read-only. Write to a clone().")
    if is_expanded(x._array):
        raise Error(
            "more than one element of the written-to tensor refers to a single memory location. "
            "Write to a clone()."
        )
    if not tracked:
        return
    advice = "in an in-place operation. Write under no_grad(), or to a clone()."
    if x._requires_grad:
        raise Error(f"a leaf Variable that requires grad is being used {advice}")
    if x._base is not None and x._is_opaque:
        raise Error(f"a view that was made under no_grad or by a Function is being used {advice}")
    if x._base is not None and x._base._requires_grad:
        raise Error(f"a view of a leaf Variable that requires grad is being used {advice}")
