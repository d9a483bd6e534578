"""Transfers to and from remote buffers, and between IPUs."""

from __future__ import annotations

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check, check_type
from tilegrad.xl.graph import gcg, ipu
from tilegrad.xl.nodes import RemoteLoad, RemoteStore, compute, record
from tilegrad.xl.remote import RemoteBuffer
from tilegrad.xl.tensor import Tensor, as_tensor, require_current
from tilegrad_compiler.core.values import op


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    """A copy of one row."""
    row = _row(remote_buffer, offset)
    t = Tensor(gcg(), remote_buffer._spec, name or "remote_load_out")
    record(RemoteLoad(f"remote_load[{remote_buffer._name}]", [row], [t], remote_buffer))
    return t


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    """Writes one row."""
    row = _row(remote_buffer, offset)
    require_current(t)
    check(t.spec == remote_buffer._spec, f"{t} does not match the rows of {remote_buffer}.")
    record(RemoteStore(f"remote_store[{remote_buffer._name}]", [row, t], [], remote_buffer))


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """The same value. The simulator sends a tensor wherever it is read."""
    with ipu(destination):
        return compute("ipu_copy", op.Identity, t)


def _row(buffer: RemoteBuffer, offset: int | Tensor) -> Tensor:
    check_type(buffer, RemoteBuffer)
    buffer._check_row(0 if isinstance(offset, Tensor) else offset)
    require_current(row := as_tensor(offset, dtypes.int32))
    check(row.nelms == 1 and not row.dtype.is_floating_point, f"The row {row} is not one integer.")
    return row
