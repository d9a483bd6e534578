"""Modules under the names of popxl-addons: `import tilegrad.xl.addons as addons`."""

from importlib.metadata import version

from tilegrad.xl.addons import (
    array_munging,
    layers,
    named_replica_grouping,
    ops,
    optimizers,
    patterns,
    remote,
    rts,
    transforms,
    utils,
)
from tilegrad.xl.addons.graph import GraphWithNamedArgs
from tilegrad.xl.addons.graph_cache import GraphCache
from tilegrad.xl.addons.host import host_load, host_store
from tilegrad.xl.addons.module import Module
from tilegrad.xl.addons.named_replica_grouping import NamedReplicaGrouping
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.addons.remote import (
    NamedRemoteBuffers,
    load_remote_graph,
    named_variable_buffers,
    store_remote_graph,
)
from tilegrad.xl.addons.seed import seed_variable
from tilegrad.xl.addons.task_session import InputStreams, OutputStreams, TaskSession
from tilegrad.xl.addons.transforms import (
    autodiff,
    autodiff_with_accumulation,
    recompute_graph,
    repeat_graph,
)
from tilegrad.xl.addons.transforms.batch_serialisation import (
    RemoteHandle,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
)
from tilegrad.xl.addons.transforms.pipelining import pipelined_execution
from tilegrad.xl.addons.utils import set_available_memory_proportion_by_ipu, timer
from tilegrad.xl.addons.variable_factory import NamedVariableFactories

GIT_COMMIT = f"tilegrad {version('tilegrad')}"

__all__ = [
    "GIT_COMMIT",
    "GraphCache",
    "GraphWithNamedArgs",
    "InputStreams",
    "Module",
    "NamedRemoteBuffers",
    "NamedReplicaGrouping",
    "NamedTensors",
    "NamedVariableFactories",
    "OutputStreams",
    "RemoteHandle",
    "TaskSession",
    "array_munging",
    "autodiff",
    "autodiff_with_accumulation",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "host_load",
    "host_store",
    "layers",
    "load_remote_graph",
    "named_replica_grouping",
    "named_variable_buffers",
    "ops",
    "optimizers",
    "patterns",
    "pipelined_execution",
    "recompute_graph",
    "remote",
    "repeat_graph",
    "rts",
    "seed_variable",
    "set_available_memory_proportion_by_ipu",
    "store_remote_graph",
    "timer",
    "transforms",
    "utils",
]
