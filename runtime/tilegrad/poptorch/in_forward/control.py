"""Loops, branches and slices that are decided while a step runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilegrad.frontends import is_tensor, library_of
from tilegrad.poptorch.in_forward.context import current_trace
from tilegrad.poptorch.settings.base import typed
from tilegrad_compiler.capture.control_flow import record_branch, record_loop
from tilegrad_compiler.errors import Error, InvalidValueError

Tensor = Any


def _checked_list(tensors: Any) -> list[Tensor]:
    if not isinstance(tensors, list):
        raise InvalidValueError("The inputs must be a list of tensors. (Object is not list)")
    for position, x in enumerate(tensors):
        if not is_tensor(x):
            raise InvalidValueError(
                "The inputs must be a list of tensors. "
                f"(Object contained in list at index {position} is not torch.tensor)"
            )
    return tensors


def _on_copies(body: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    """Inputs are passed by value, and results come as a list."""

    def run(*inputs: Tensor) -> list[Tensor]:
        results = body(*(x.clone() for x in inputs))
        return (
            list(results)
            if isinstance(results, (list, tuple))
            else [results] * (results is not None)
        )

    return run


def for_loop(count: int, body: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Runs `inputs = body(*inputs)` `count` times. The body is compiled once."""
    tensors, turn = _checked_list(inputs), _on_copies(body)
    if typed("count", count, int) < 0:
        raise InvalidValueError(f"The count of a loop cannot be negative, but is {count}.")
    if trace := current_trace.get():
        trace.recorder.locate()
        return record_loop(trace.recorder, count, turn, tensors)
    for _ in range(count):
        tensors = turn(*tensors)
    return list(tensors)


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: list[Tensor],
    else_body: Callable[..., Any],
    else_inps: list[Tensor],
) -> list[Tensor]:
    """Runs one of two functions, whose results must have the same shapes and types."""
    ways = [
        (_on_copies(then_body), _checked_list(then_inps)),
        (_on_copies(else_body), _checked_list(else_inps)),
    ]
    if (trace := current_trace.get()) and is_tensor(condition):
        trace.recorder.locate()
        return record_branch(trace.recorder, condition, *ways)
    body, inputs = ways[0 if condition else 1]
    return body(*inputs)


def _window(tensor: Tensor, start: Tensor, size: int, step: int) -> Tensor:
    if size < 1 or step < 1:
        raise Error("The start and end of a slice must be different, and its step at least 1.")
    offset = start.reshape(()).long() if is_tensor(start) else start
    return library_of(tensor).arange(0, size, step) + offset


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """`start : start + size : step` along `dim`, where `start` is a tensor."""
    window, trace = _window(tensor, start, size, step), current_trace.get()
    is_strict = trace and (trace.options.use_model or trace.options.offline_target)
    if is_strict and tensor.shape[dim] % size:
        raise Error(f"The size of the slice ({size}) must be a factor of the slicing dimension.")
    return tensor.index_select(dim, window)


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of `input`, with `src` at `start : start + size` along `dim`."""
    if input.ndim != src.ndim:
        raise Error(f"input and src must have the same dimensionality: {input.ndim}, {src.ndim}.")
    if input.dtype != src.dtype:
        raise Error(f"input and src must have the same dtype: {input.dtype}, {src.dtype}.")
    return input.index_copy(dim, _window(input, start, size, 1), src)


def _refusing(name: str, instead: str) -> Callable[..., Sequence[Tensor]]:
    def refuse(*args: Any, **kwargs: Any) -> Sequence[Tensor]:
        raise Error(f"{name} is not supported. {instead}")

    refuse.__name__, refuse.__doc__ = name, "Is not supported, and says so."
    return refuse


ctc_beam_search_decoder = _refusing("ctc_beam_search_decoder", "Decode the results on the host.")
fps = _refusing("fps", "Call torch_cluster's through tilegrad.CPU.")
nearest = _refusing("nearest", "Use torch.cdist and argmin.")
