"""Lets Accelerate, and so Hugging Face's Trainer, take "tilegrad" as a back end of torch.compile.

Accelerate checks the name against a list of its own, and never asks PyTorch. PyTorch calls
`register` when it is imported, so this package stands apart, and imports nothing of tilegrad.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE, _NAME = "accelerate.utils.dataclasses", "TILEGRAD"


def register() -> None:
    if _MODULE in sys.modules:
        _extend(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    """Extends that one module once it has been run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        run = spec.loader.exec_module

        def run_and_extend(module: ModuleType) -> None:
            run(module)
            _extend(module)

        spec.loader.exec_module = run_and_extend  # type: ignore[method-assign]
        return spec


def _extend(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if isinstance(backends, type) and issubclass(backends, str):
        ours: Any = str.__new__(backends, _NAME)
        ours._name_ = ours._value_ = _NAME
        backends._value2member_map_.setdefault(_NAME, ours)  # type: ignore[attr-defined]
