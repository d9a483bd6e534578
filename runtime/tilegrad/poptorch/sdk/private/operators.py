"""`torch.ops.poptorch`."""

from __future__ import annotations

import torch

from tilegrad.poptorch.in_forward.context import current_trace
from tilegrad.poptorch.in_forward.hints import NameScope
from tilegrad_compiler.errors import Error, InvalidValueError

__all__ = ["internal_cast", "pop_name_scope", "push_name_scope"]
_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}


def push_name_scope(name: str) -> None:
    if trace := current_trace.get():
        trace.pushed_scopes.append(NameScope(name).__enter__())


def pop_name_scope() -> None:
    if trace := current_trace.get():
        if not trace.pushed_scopes:
            raise Error("pop_name_scope has no push_name_scope before it.")
        trace.pushed_scopes.pop().__exit__()


def internal_cast(x: torch.Tensor, name: str) -> torch.Tensor:
    if name not in _TYPES:
        raise InvalidValueError(f"internal_cast takes {' or '.join(_TYPES)}, not {name!r}.")
    return x.to(_TYPES[name])
