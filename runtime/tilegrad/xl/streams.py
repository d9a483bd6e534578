"""Streams, through which a run exchanges data with the host."""

from __future__ import annotations

from collections.abc import Iterable

from tilegrad.xl import dtypes
from tilegrad.xl.graph import gir
from tilegrad.xl.tensor import TensorSpec


class Stream:
    def __init__(self, spec: TensorSpec, name: str) -> None:
        self.spec, self.shape, self.dtype = spec, spec.shape, spec.dtype
        self._ir = gir()
        self.tensor_id = self._ir.main_graph._names.claim(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tensor_id}: {self.spec})"


class HostToDeviceStream(Stream):
    """A key of the inputs of `Session.run`, which `ops.host_load` reads."""


class DeviceToHostStream(Stream):
    """A key of the results of `Session.run`, which `ops.host_store` writes."""


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> HostToDeviceStream:
    """A stream from the host. `shape` is that of one transfer to one replica."""
    return HostToDeviceStream(TensorSpec(shape, dtype), name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    """A stream to the host. `shape` is that of one transfer from one replica."""
    return DeviceToHostStream(TensorSpec(shape, dtype), name or "d2h_stream")
