"""Reads .npz files. Unlike `numpy.load`, it tells an array's shape without unpacking the array."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Collection
from pathlib import Path
from tokenize import TokenError

from numpy.lib import format as npy

from tilegrad.storage.archives import opened_archive
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.memory import require_memory

_KIND = "an .npz file"
_MOST_HEADER_BYTES = 2**16


def types_in(path: Path) -> dict[str, Value]:
    with opened_archive(path, _KIND) as archive:
        return {key: _type_of(archive, member) for key, member in _members(archive).items()}


def read(path: Path, keys: Collection[str]) -> dict[str, NDArray]:
    with opened_archive(path, _KIND) as archive:
        members, arrays = _members(archive), {}
        require_memory(sum(members[key].file_size for key in keys), f"The arrays of {path}")
        for key in keys:
            with archive.open(members[key]) as file:
                arrays[key] = npy.read_array(file, allow_pickle=False)
        return arrays


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    arrays = (member for member in archive.infolist() if member.filename.endswith(".npy"))
    return {member.filename.removesuffix(".npy"): member for member in arrays}


def _type_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Value:
    with archive.open(member) as file:
        start = io.BytesIO(file.read(_MOST_HEADER_BYTES))  # a header may claim to be 4 GB long
    try:
        is_short = npy.read_magic(start) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(
            start
        )
    except (LookupError, MemoryError, SyntaxError, TokenError, ValueError):
        raise ValueError(f"{member.filename} does not start as an array does") from None
    size, held = math.prod(shape) * dtype.itemsize, member.file_size - start.tell()
    if not dtype.hasobject and (min(shape, default=0) < 0 or size != held):
        raise ValueError(f"{member.filename} claims the shape {shape}, but has {held:,} bytes")
    return Value(shape, dtype)
