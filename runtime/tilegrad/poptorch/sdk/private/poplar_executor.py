"""`poptorch._poplar_executor`. It holds no state, for `poptorch_geometric` runs it again."""

from __future__ import annotations

from tilegrad.poptorch.executor import PoplarExecutor
from tilegrad.poptorch.extensions import SUBSTITUTIONS, Substitution

__all__ = ["PoplarExecutor"]


class _OverwriteContextManager:
    @staticmethod
    def registerSubsitutionManager(manager: type[Substitution]) -> None:  # so spelt in PopTorch
        if manager not in SUBSTITUTIONS:
            SUBSTITUTIONS.append(manager)
