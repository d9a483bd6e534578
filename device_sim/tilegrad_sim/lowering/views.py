"""Other names for elements that stay where they are."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from tilegrad_compiler.core.values import Step
from tilegrad_sim.lowering.tasks import PERSISTENT, Tensor

LINEAR = "linear"
"""The layout of what comes from the host: consecutive elements on consecutive tiles."""


class View(NamedTuple):
    """A tensor as a reshape, transpose or slice shows it."""

    tensor: Tensor
    path: Hashable = ()
    """The permutations and slices that lead to it."""
    turned: bool = False

    @property
    def layout(self) -> Hashable:
        """Views with equal layouts have matching elements on the same tiles."""
        return hash((self.tensor.layout, self.path)) if self.path else self.tensor.layout

    @property
    def is_strided(self) -> bool:
        """As an attention head is, cut from a wider tensor. A product copies it together first."""
        return bool(self.path) and self.tensor.role not in PERSISTENT

    def through(self, step: Step) -> View:
        """After a step that moves nothing."""
        name = step.operator.name
        if name == "Checkpoint":
            self.tensor.checkpoint = True
        if name not in ("Transpose", "Slice"):
            return self
        perm = step.attributes.get("perm")
        turns = perm is not None and perm[-1] != len(perm) - 1
        return View(self.tensor, hash((self.path, *step.attributes.values())), self.turned != turns)
