"""Adding PyTorch operators that tilegrad lacks, from Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def register_operator(name: str, function: Callable[..., Any]) -> None:
    """Traces `function` in the place of an operator, such as `"aten::igamma"`.

    It takes the operator's arguments and is written with other PyTorch operators, from which its
    gradient follows. Models that are already compiled do not change.
    """
    from tilegrad_compiler.capture.pytorch.decompositions import USER_DEFINED

    USER_DEFINED[_existing(name)] = function


def register_host_operator(name: str) -> None:
    """Lets PyTorch itself compute an operator and its gradient, in the middle of each step."""
    from tilegrad_compiler.capture.pytorch.host_operators import ON_HOST

    ON_HOST.add(_existing(name))


def _existing(name: str) -> str:
    import torch

    from tilegrad_compiler.errors import UsageError

    namespace, _, rest = name.partition("::")
    operator, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), operator), overload or "default")
    except (AttributeError, RuntimeError):
        raise UsageError(
            f"PyTorch has no operator {name!r}. Give the name as tilegrad's error does, such as "
            "'aten::igamma' or 'aten::sum.dim_IntList'."
        ) from None
    return str(found.name())
