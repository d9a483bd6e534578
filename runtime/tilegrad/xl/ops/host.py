"""Transfers to and from the host. Each execution moves the stream's next slice."""

from __future__ import annotations

from tilegrad.xl.errors import check, check_type
from tilegrad.xl.graph import gcg, gir
from tilegrad.xl.nodes import HostLoad, HostStore, record
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from tilegrad.xl.tensor import Tensor, require_current


def host_load(stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """The stream's next slice from the host."""
    _require_stream(stream, HostToDeviceStream)
    t = Tensor(gcg(), stream.spec, name or "host_load_out")
    record(HostLoad(f"host_load[{stream.tensor_id}]", [], [t], stream))
    return t


def host_store(stream: DeviceToHostStream, t: Tensor) -> None:
    """Makes `t` the stream's next slice for the host."""
    _require_stream(stream, DeviceToHostStream)
    require_current(t)
    check(t.spec == stream.spec, f"The shape or dtype of {t} does not match {stream}.")
    record(HostStore(f"host_store[{stream.tensor_id}]", [t], [], stream))


def _require_stream(stream: Stream, kind: type[Stream]) -> None:
    check_type(stream, kind)
    check(stream._ir is gir(), f"{stream} belongs to another Ir.")
