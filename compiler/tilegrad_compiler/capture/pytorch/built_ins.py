"""Python's `len` and `isinstance` as the model sees them while it is traced."""

from __future__ import annotations

import sys
from typing import Any

import torch

from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.numbers import is_models

_LEN, _ISINSTANCE = len, isinstance
_LIKE = {torch.SymInt: 0, torch.SymFloat: 0.0}


def _len(sized: Any, /) -> Any:
    """The built-in one insists on a real integer, which would fix the size."""
    is_free = type(sized) is private.FakeTensor and sized.ndim
    return sized.shape[0] if is_free else _LEN(sized)


def _isinstance(x: Any, kinds: Any, /) -> bool:
    if type(x) in _LIKE and is_models(sys._getframe(1)) and _ISINSTANCE(_LIKE[type(x)], kinds):
        return True
    return _ISINSTANCE(x, kinds)


FOR_SYMBOLS = {"len": _len, "isinstance": _isinstance}
