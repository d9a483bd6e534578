"""Makes one of our packages, with its submodules, importable under another name."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


@dataclass
class _Submodules:
    """Without this finder, each would be loaded a second time, with classes of its own."""

    theirs: str
    ours: str

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith(f"{self.theirs}.") and find_spec(self._real(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._real(module.__name__))

    def _real(self, name: str) -> str:
        return self.ours + name.removeprefix(self.theirs)


def alias(theirs: str, ours: str) -> None:
    sys.meta_path.insert(0, _Submodules(theirs, ours))
    sys.modules[theirs] = import_module(ours)
