"""Calls a function of `torch.nn.functional` from a function mode that is to see its insides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

_TESTS = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"


def _past_its_first_test(func: Any, _: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For PyTorch 2.11, which has no way of its own."""
    waiting = {get_ident()}

    def once_false(test: Callable[..., bool]) -> Callable[..., bool]:
        def answer(*operands: Any) -> bool:
            is_first = get_ident() in waiting
            waiting.discard(get_ident())
            return not is_first and test(*operands)

        return answer

    tests: dict[str, Any] = {name: once_false(getattr(functional, name)) for name in _TESTS}
    with patch.multiple(functional, **tests):
        return func(*args, **kwargs)


redispatch_function: Callable[..., Any] = getattr(
    torch.overrides, "redispatch_function", _past_its_first_test
)
