"""Makes one definition a function of the package, a method of tensors and an in-place form."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tilegrad.eager._core.context import grad_enabled
from tilegrad.eager._core.dispatch import in_place
from tilegrad.eager._core.numbers import whole
from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.errors import Error, InvalidTypeError

Body = TypeVar("Body", bound=Callable[..., Any])
Number = bool | int | float
Operand = Tensor | Number
Dims = int | Sequence[int] | None

PUBLIC: dict[str, Callable[..., Any]] = {}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Picked(NamedTuple):
    """Elements, and where they were found."""

    values: Tensor
    indices: Tensor


def integers(given: Sequence[Any]) -> tuple[int, ...]:
    """Takes `f(2, 3)` and `f((2, 3))` alike."""
    items = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    try:
        return tuple(map(whole, items))
    except TypeError:
        raise InvalidTypeError(f"Sizes and dimensions must be integers, not {items}.") from None


def operator(
    *other_names: str, function: bool = True, method: bool = True, inplace: bool = False
) -> Callable[[Body], Body]:
    def publish(body: Body) -> Body:
        flexible = _flexible(body)
        if function:  # where pickle looks for it, in a module that keeps it as its activation
            flexible.__module__, flexible.__qualname__ = "tilegrad.eager", body.__name__
        for name in (body.__name__, *other_names):
            if function:
                PUBLIC[name] = flexible
            if method:
                setattr(Tensor, name, flexible)
            if inplace:
                setattr(Tensor, f"{name}_", in_place_form(body))
        return body

    return publish


def method(*other_names: str) -> Callable[[Body], Body]:
    return operator(*other_names, function=False)


def function(*other_names: str) -> Callable[[Body], Body]:
    return operator(*other_names, method=False)


def in_place_form(body: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(body)
    def write(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return in_place(body, self, *args, **kwargs)

    write.__doc__ = f"`{body.__name__}`, written into this tensor."
    return write


def _flexible(body: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `out=`, and numpy's names for `dim` and `keepdim`."""
    parameters = inspect.signature(body).parameters
    renamed = {old: new for old, new in _NUMPY_KEYWORDS.items() if new in parameters}

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return body(*args)
        out = kwargs.pop("out", None)
        result = body(*args, **{renamed.get(name, name): a for name, a in kwargs.items()})
        if out is None:
            return result
        if isinstance(result, Tensor):
            return _into(out, result)
        return type(result)(*map(_into, out, result))

    return call


def _into(out: Tensor, result: Tensor) -> Tensor:
    if grad_enabled.get() and (result.requires_grad or out.requires_grad):
        raise Error("functions with out=... arguments don't support automatic differentiation")
    return in_place(lambda _: result, out if out.shape == result.shape else out.resize_as_(result))
