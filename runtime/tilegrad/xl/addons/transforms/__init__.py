"""What can be made of a module's graph."""

from tilegrad.xl.addons.transforms.autodiff import (
    autodiff,
    autodiff_with_accumulation,
    recompute_graph,
)
from tilegrad.xl.addons.transforms.repeat_graph import repeat_graph

__all__ = ["autodiff", "autodiff_with_accumulation", "recompute_graph", "repeat_graph"]
