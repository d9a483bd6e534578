"""How a row of the operator table is written.

A *standard* operator is ONNX's, with a shape rule and a numpy kernel. A *composite* is ours, and
its expansion into other operators gives both unless it has its own. A standard operator may
have an expansion too, for the types that a provider has no kernel for.

A gradient rule is called as `rule(g, y, *inputs, **attributes)`, with `g` the gradient of the
output `y`; with several outputs both are lists, and `g` has None where nothing flows back. It
returns one thunk per input, called only if that input needs a gradient. None, or a list that ends
early, means no gradient. Results may keep broadcast dimensions, which the walk sums away.
An operator without a rule is differentiated through its expansion.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from tilegrad_compiler.core.shapes import agree
from tilegrad_compiler.core.values import OPERATORS, Operator, Thunks, Value
from tilegrad_compiler.errors import Error

Rule = TypeVar("Rule", bound=Callable[..., Thunks])
Expansion = TypeVar("Expansion", bound=Callable[..., Value | Sequence[Value]])


def add_operator(name: str, **fields: Any) -> None:
    assert name not in OPERATORS
    OPERATORS[name] = Operator(name, **fields)


def standard(
    name: str, infer: Callable[..., Any], kernel: Callable[..., Any], **fields: Any
) -> Callable[[Rule], Rule]:
    """Adds an ONNX operator. Decorates its gradient rule, or takes it as `gradient=`."""
    add_operator(name, infer=infer, kernel=kernel, is_standard=True, **fields)
    return gradient(name)


def composite(name: str, **fields: Any) -> Callable[[Expansion], Expansion]:
    """Adds an operator of our own. Decorates its expansion."""
    add_operator(name, **fields)
    return expansion(name)


def gradient(name: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPERATORS[name].gradient = rule
        return rule

    return register


def expansion(name: str) -> Callable[[Expansion], Expansion]:
    def register(function: Expansion) -> Expansion:
        OPERATORS[name].expansion = function
        return function

    return register


def computed(gradients: Iterable[Value | None]) -> Thunks:
    """The thunks of a rule that finds all its gradients at once."""
    return [partial(lambda g: g, g) for g in gradients]


def same_type(x: Value, *_: Any, **__: Any) -> Value:
    """The shape rule of an operator whose output is like its first input."""
    return Value(x.shape, x.dtype)


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def require_one_dtype(*values: Value | None) -> None:
    require(len({x.dtype for x in values if x is not None}) == 1, "the element types differ.")


def are_alike(these: Sequence[Value], those: Sequence[Value]) -> bool:
    """In number, shapes and types, where they must be."""
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(
        a.dtype == b.dtype and agree(a.shape, b.shape) for a, b in pairs
    )
