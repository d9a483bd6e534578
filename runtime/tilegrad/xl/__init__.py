"""Explicit graphs under PopXL's names: `import tilegrad.xl as popxl`."""

from tilegrad.xl import ops, transforms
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
from tilegrad.xl.graph import Graph, gcg, gir, in_sequence, name_scope
from tilegrad.xl.ir import Ir, ReplicaGrouping
from tilegrad.xl.session import Session
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from tilegrad.xl.tensor import (
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
    variable,
)

__all__ = [
    "DeviceToHostStream",
    "Graph",
    "HostToDeviceStream",
    "Ir",
    "ReplicaGrouping",
    "Session",
    "Tensor",
    "TensorByRef",
    "TensorSpec",
    "bool",
    "constant",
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
    "name_scope",
    "ops",
    "transforms",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variable",
]
