"""A stream and its transfer in one call."""

from __future__ import annotations

from typing import Any

from tilegrad.xl import dtypes, ops
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from tilegrad.xl.tensor import Tensor, require_current
from tilegrad_compiler.core.dtypes import NDArray


def host_load(
    array: Any, dtype: dtypes.dtype | None = None, name: str | None = None
) -> tuple[NDArray, HostToDeviceStream, Tensor]:
    """The data as numpy, a stream of its shape, and the tensor that is loaded from the stream."""
    data = dtypes.host_data(array, dtype)
    stream = h2d_stream(data.shape, dtypes.as_dtype(data.dtype), name and f"{name}_stream")
    return data, stream, ops.host_load(stream, name)


def host_store(t: Tensor) -> DeviceToHostStream:
    """Sends `t` to the host, through a new stream that this returns."""
    require_current(t)
    stream = d2h_stream(t.shape, t.dtype, f"{t.name}_stream")
    ops.host_store(stream, t)
    return stream
