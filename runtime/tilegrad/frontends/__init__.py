"""The libraries that a model can be written in. Each is imported only when it is in use."""

from __future__ import annotations

import sys
from typing import Any

from tilegrad.frontends.interface import Frontend
from tilegrad_compiler.errors import Error


def loaded_frontends() -> list[Frontend]:
    frontends: list[Frontend] = []
    if "torch" in sys.modules:
        from tilegrad.frontends.pytorch import PyTorch

        frontends.append(PyTorch())
    if "tilegrad.eager" in sys.modules:
        from tilegrad.frontends.eager import Eager

        frontends.append(Eager())
    return frontends


def frontend_of(model: Any) -> Frontend:
    for frontend in loaded_frontends():
        if isinstance(model, frontend.library.nn.Module):
            return frontend
    raise Error(f"Invalid type {type(model).__name__} for the model: expected an nn.Module.")


def seed_hosts(seed: int) -> None:
    for frontend in loaded_frontends():
        frontend.library.manual_seed(seed)


def library_of(tensor: Any) -> Any:
    return next(
        (f.library for f in loaded_frontends() if isinstance(tensor, f.library.Tensor)), None
    )


def is_tensor(candidate: Any) -> bool:
    return library_of(candidate) is not None
