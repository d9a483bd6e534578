"""Modules under the names of popxl-addons: `import tilegrad.xl.addons as addons`."""

from tilegrad.xl.addons import ops, transforms
from tilegrad.xl.addons.graph import GraphWithNamedArgs
from tilegrad.xl.addons.graph_cache import GraphCache
from tilegrad.xl.addons.host import host_load, host_store
from tilegrad.xl.addons.module import Module
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.addons.transforms import autodiff, autodiff_with_accumulation
from tilegrad.xl.addons.variable_factory import NamedVariableFactories

__all__ = [
    "GraphCache",
    "GraphWithNamedArgs",
    "Module",
    "NamedTensors",
    "NamedVariableFactories",
    "autodiff",
    "autodiff_with_accumulation",
    "host_load",
    "host_store",
    "ops",
    "transforms",
]
