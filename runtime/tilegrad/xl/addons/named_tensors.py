"""Tensors by dotted name."""

from __future__ import annotations

from tilegrad.xl.addons.tree import Tree
from tilegrad.xl.tensor import Tensor


class NamedTensors(Tree[Tensor]):
    """Tensors that are reached as `tensors.a.b` or `tensors["a.b"]`."""

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        """All of them by dotted name."""
        return self.to_dict()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All of them, sorted by the tensors' own names."""
        return tuple(sorted(self.to_dict().values(), key=lambda t: t.name))
