"""Makes a module of ours, with its submodules, importable under another name."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# Stored pickles, as in saved executables, name each class by the module that it was in then.
_MOVED = "executor", "in_forward", "optim.algorithms", "optim.base", "placement", "settings"
_REAL_NAMES = {f"tilegrad.{name}": f"tilegrad.poptorch.{name}" for name in _MOVED}
_REAL_NAMES["tilegrad.loading"] = "tilegrad.poptorch.data_loader"


def _real(name: str) -> str:
    for other, ours in _REAL_NAMES.items():
        if f"{name}.".startswith(f"{other}."):
            return ours + name.removeprefix(other)
    return name


class Finder:
    """Without it, each submodule would be loaded a second time, with classes of its own."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_alias = _real(name) != name and find_spec(_real(name))
        return ModuleSpec(name, self) if is_alias else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_real(module.__name__))


def alias(other: str, ours: str) -> ModuleType:
    _REAL_NAMES[other], sys.modules[other] = ours, import_module(ours)
    # Importing a submodule sets its parent's attribute, which may be a function of the same name.
    for name in [name for name in sys.modules if name.startswith(f"{ours}.")]:
        sys.modules[other + name.removeprefix(ours)] = sys.modules[name]
    return sys.modules[other]


def has_sdk() -> bool:
    """Whether the script has imported tilegrad by the name `poptorch`."""
    return sys.modules.get("poptorch") is sys.modules["tilegrad"]


sys.meta_path.insert(0, Finder())
