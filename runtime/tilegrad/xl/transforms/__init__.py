"""Transforms, which make graphs from graphs."""

from typing import TYPE_CHECKING

from tilegrad.xl.transforms.connections import GradGraphInfo

if TYPE_CHECKING:
    from tilegrad.xl.transforms.autodiff import autodiff
else:
    from tilegrad.xl.transforms import autodiff  # a module that can be called

__all__ = ["GradGraphInfo", "autodiff"]
