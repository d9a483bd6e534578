"""Writes ONNX models of any size, so that a crash leaves the whole old one or the whole new one."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.files import StrPath, flush, replacing

if TYPE_CHECKING:
    import onnx

EMBEDDED_LIMIT = 2**31 - 2**20
"""The bytes that an ONNX file may have. Protobuf stops at 2 GB."""
_SMALL = 1024  # bytes; shape inference needs small tensors in the model
_ALIGNMENT = 4096


def embed(model: onnx.ModelProto, tensors: Mapping[str, NDArray]) -> None:
    """Makes `tensors` the model's initializers."""
    from onnx import numpy_helper

    del model.graph.initializer[:]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in tensors.items())


def write_model(model: onnx.ModelProto, tensors: Mapping[str, NDArray], path: StrPath) -> None:
    """Writes `model` with `tensors` as its initializers.

    External data is named after its contents and put in place first, so that the model at `path`
    never points to another model's.
    """
    target = Path(path)
    del model.graph.initializer[:]
    size = model.ByteSize() + sum(x.nbytes + len(name) + 64 for name, x in tensors.items())
    large = {k: x for k, x in tensors.items() if size > EMBEDDED_LIMIT and x.nbytes > _SMALL}
    embed(model, {name: x for name, x in tensors.items() if name not in large})
    data = target.with_name(f"{target.name}.{_digest(large)}.data")
    with replacing(target) as draft, ExitStack() as first:
        superseded = _own_data_of(target)
        if large:
            _write_data(model, large, first.enter_context(replacing(data)))
        draft.write_bytes(model.SerializeToString())
        flush(draft)
    for old in superseded - {data}:
        old.unlink(missing_ok=True)


def _own_data_of(target: Path) -> set[Path]:
    """The external data of an earlier write to the same path."""
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{16}}\.data")
    neighbours = target.parent.iterdir() if target.is_file() else ()
    found = [path for path in neighbours if pattern.fullmatch(path.name)]
    return {path for path in found if path.name.encode() in target.read_bytes()}


def _digest(tensors: Mapping[str, NDArray]) -> str:
    digest = hashlib.sha256()
    for name, x in tensors.items():
        digest.update(f"{name} {x.nbytes} ".encode())
        digest.update(x.tobytes())
    return digest.hexdigest()[:16]


def _write_data(model: onnx.ModelProto, tensors: Mapping[str, NDArray], path: Path) -> None:
    from onnx import numpy_helper

    with path.open("wb") as data:
        for name, x in tensors.items():
            full = numpy_helper.from_array(x, name)
            offset = data.seek(-data.tell() % _ALIGNMENT, os.SEEK_CUR)
            entries = {"location": path.name, "offset": offset, "length": data.write(full.raw_data)}
            tensor = model.graph.initializer.add(
                name=name, dims=full.dims, data_type=full.data_type, data_location=full.EXTERNAL
            )
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
