"""Writes files so that a reader, or a crash, finds the whole old one or the whole new one."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error

if TYPE_CHECKING:
    import onnx

StrPath = str | os.PathLike[str]

EMBEDDED_LIMIT = 2**31 - 2**20
"""The bytes that an ONNX file may have. Protobuf stops at 2 GB."""
_SMALL = 1024  # bytes; shape inference needs small tensors in the model
_ALIGNMENT = 4096


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` if all goes well."""
    target = Path(path)
    draft = target.parent / f".{target.name}.{secrets.token_hex(4)}.tmp"
    try:
        draft.touch(exist_ok=False)
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        raise Error(f"Cannot write {target}: {error.strerror or error}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def embed(model: onnx.ModelProto, tensors: Mapping[str, NDArray]) -> None:
    """Makes `tensors` the model's initializers."""
    from onnx import numpy_helper

    del model.graph.initializer[:]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in tensors.items())


def write_model(model: onnx.ModelProto, tensors: Mapping[str, NDArray], path: StrPath) -> None:
    """Writes `model` with `tensors` as its initializers.

    External data is named after its contents and written first, so that the model at `path` never
    points to another model's.
    """
    target = Path(path)
    del model.graph.initializer[:]
    size = model.ByteSize() + sum(x.nbytes + len(name) + 64 for name, x in tensors.items())
    large = {k: x for k, x in tensors.items() if size > EMBEDDED_LIMIT and x.nbytes > _SMALL}
    embed(model, {name: x for name, x in tensors.items() if name not in large})
    superseded = _own_data_of(target)
    with replacing(target) as draft:
        data = _write_data(model, large, target) if large else None
        draft.write_bytes(model.SerializeToString())
    for old in superseded - {data}:
        old.unlink(missing_ok=True)


def _own_data_of(target: Path) -> set[Path]:
    """The external data of an earlier write to the same path."""
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{16}}\.data")
    neighbours = target.parent.iterdir() if target.is_file() else ()
    found = [path for path in neighbours if pattern.fullmatch(path.name)]
    return {path for path in found if path.name.encode() in target.read_bytes()}


def _write_data(model: onnx.ModelProto, tensors: Mapping[str, NDArray], target: Path) -> Path:
    from onnx import numpy_helper

    digest = hashlib.sha256()
    for name, x in tensors.items():
        digest.update(name.encode() + x.tobytes())
    path = target.with_name(f"{target.name}.{digest.hexdigest()[:16]}.data")
    with replacing(path) as draft, draft.open("wb") as data:
        for name, x in tensors.items():
            full = numpy_helper.from_array(x, name)
            offset = data.seek(-data.tell() % _ALIGNMENT, os.SEEK_CUR)
            entries = {"location": path.name, "offset": offset, "length": data.write(full.raw_data)}
            tensor = model.graph.initializer.add(
                name=name, dims=full.dims, data_type=full.data_type, data_location=full.EXTERNAL
            )
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
    return path
