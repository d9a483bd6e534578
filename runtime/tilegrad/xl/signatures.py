"""Finds the tensors among a function's arguments, which become a graph's inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilegrad.xl.tensor import Tensor, TensorSpec, graph_input
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError

Replace = Callable[[Any, str, inspect.Parameter], Any]


def bind(
    fn: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    signature = inspect.signature(fn)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(fn, "__qualname__", type(fn).__name__)
        raise InvalidValueError(
            f"The arguments do not match the signature {name}{signature}: {error}."
        ) from None


def replace_tensors(call: inspect.BoundArguments, replace: Replace) -> None:
    """Calls `replace(tensor or spec, its name, its parameter)` in signature order."""

    def visit(value: Any, name: str, parameter: inspect.Parameter) -> Any:
        if isinstance(value, Tensor | TensorSpec):
            return replace(value, name, parameter)
        if type(value) in (list, tuple):
            items = [visit(x, f"{name}_{i}", parameter) for i, x in enumerate(value)]
            unchanged = all(new is old for new, old in zip(items, value, strict=True))
            return value if unchanged else type(value)(items)
        return value

    for name, value in call.arguments.items():
        parameter = call.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            call.arguments[name] = {key: visit(x, key, parameter) for key, x in value.items()}
        else:
            call.arguments[name] = visit(value, name, parameter)


def as_input(like: Tensor | TensorSpec, name: str, parameter: inspect.Parameter) -> Tensor:
    # As text, to see through postponed annotations and `list[TensorByRef]` alike.
    by_ref = "TensorByRef" in str(parameter.annotation)
    return graph_input(like.shape, like.dtype, name, by_ref, like.meta_shape)


def returned_tensors(returned: Any) -> list[Tensor]:
    if returned is None:
        return []
    many = isinstance(returned, Iterable) and not isinstance(returned, Tensor)
    results = list(returned) if many else [returned]
    for position, y in enumerate(results):
        if not isinstance(y, Tensor):
            raise InvalidTypeError(
                "A graph's function must return None, a Tensor or an iterable of Tensors, "
                f"but its result {position} is a {type(y).__name__}."
            )
    return results


def tensors_among(
    fn: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]
) -> list[Tensor]:
    """The arguments that the graph of `fn` takes as its first inputs."""
    found: list[Tensor] = []
    replace_tensors(bind(fn, args, kwargs), lambda tensor, *_: found.append(tensor))
    return found
