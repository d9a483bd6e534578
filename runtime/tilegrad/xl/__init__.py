"""Explicit graphs under PopXL's names: `import tilegrad.xl as popxl`."""

from tilegrad.xl import ops, transforms, utils
from tilegrad.xl.dtypes import bool_ as bool
from tilegrad.xl.dtypes import (
    dtype,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tilegrad.xl.graph import Graph, gcg, gir, in_sequence, io_tiles, ipu, name_scope
from tilegrad.xl.ir import Ir
from tilegrad.xl.remote import RemoteBuffer, remote_buffer, replica_sharded_buffer
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.session import Session
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from tilegrad.xl.tensor import (
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
)
from tilegrad.xl.utils import create_seeds
from tilegrad.xl.variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_variable,
    variable,
)

__all__ = [
    "DeviceToHostStream",
    "Graph",
    "HostToDeviceStream",
    "Ir",
    "RemoteBuffer",
    "ReplicaGrouping",
    "Session",
    "Tensor",
    "TensorByRef",
    "TensorSpec",
    "bool",
    "constant",
    "create_seeds",
    "d2h_stream",
    "dtype",
    "float16",
    "float32",
    "float64",
    "gcg",
    "gir",
    "graph_input",
    "graph_output",
    "h2d_stream",
    "in_sequence",
    "int8",
    "int16",
    "int32",
    "int64",
    "io_tiles",
    "ipu",
    "name_scope",
    "ops",
    "remote_buffer",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "transforms",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "utils",
    "variable",
]
