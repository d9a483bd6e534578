"""Adding operators from Python."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tilegrad_compiler.errors import Error, UsageError

_CUSTOM: dict[str, Callable[..., Any]] = {}


def register_operator(name: str, function: Callable[..., Any]) -> None:
    """Traces `function` in the place of a PyTorch operator, such as `"aten::igamma"`.

    It takes the operator's arguments and is written with other operators, from which its gradient
    follows. A name in a domain of your own, `"my.domain::Name"`, is one for `custom_op`.
    """
    if "::" in name and not name.startswith("aten::"):
        _CUSTOM[name] = function
    if name not in _CUSTOM or _pytorch_operator(name):
        from tilegrad_compiler.capture.pytorch.decompositions import USER_DEFINED

        USER_DEFINED[_existing(name)] = function


def register_host_operator(name: str) -> None:
    """Lets PyTorch itself compute an operator and its gradient, in the middle of each step."""
    from tilegrad_compiler.capture.pytorch.host_operators import ON_HOST

    ON_HOST.add(_existing(name))


def custom_operator(
    domain: str, name: str, default: Callable[..., Any] | None
) -> Callable[..., Any]:
    """The function that `custom_op` calls for this name."""
    if (
        found := _CUSTOM.get(f"{domain}::{name}")
        or _pytorch_operator(f"{domain}::{name}")
        or default
    ):
        return found
    raise Error(
        f"No operator {domain}::{name} is registered, and PopART's C++ operators cannot be loaded. "
        f"Write it in Python, and pass that to tilegrad.register_operator('{domain}::{name}', ...)."
    )


def _pytorch_operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    operator, _, overload = rest.partition(".")
    try:
        packet = getattr(getattr(sys.modules["torch"].ops, namespace), operator)
        return getattr(packet, overload or "default")
    except (AttributeError, KeyError, RuntimeError):
        return None


def _existing(name: str) -> str:
    if not (found := _pytorch_operator(name)):
        raise UsageError(
            f"PyTorch has no operator {name!r}. Give the name as tilegrad's error does, such as "
            "'aten::igamma' or 'aten::sum.dim_IntList'."
        )
    return str(found.name())
