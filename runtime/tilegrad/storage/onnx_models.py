"""Writes ONNX models of any size, so that a crash leaves the whole old one or the whole new one."""

from __future__ import annotations

import filecmp
import hashlib
import mmap
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.files import StrPath, accessing, flush, replacing

if TYPE_CHECKING:
    import onnx

EMBEDDED_LIMIT = 2**31 - 2**20
"""The bytes that an ONNX file may have. Protobuf stops at 2 GB."""
_SMALL = 1024  # bytes; shape inference needs small tensors in the model
_ALIGNMENT = 4096
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # their fields' numbers in onnx.proto


def embed(model: onnx.ModelProto, tensors: Mapping[str, NDArray]) -> None:
    """Makes `tensors` the model's initializers."""
    from onnx import numpy_helper

    del model.graph.initializer[:]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in tensors.items())


def write_model(
    model: onnx.ModelProto,
    tensors: Mapping[str, NDArray],
    path: StrPath,
    place_companion: Callable[[], object] | None = None,
) -> None:
    """Writes `model` with `tensors` as its initializers, without a copy of them all.

    External data is named after its contents and put in place first, so that the model at `path`
    never points to another model's. A companion is a file that must match the model. While it is
    put in place, no other model is at `path`.
    """
    target = Path(path)
    del model.graph.initializer[:]
    size = model.ByteSize() + sum(x.nbytes + len(name) + 64 for name, x in tensors.items())
    large = {k: x for k, x in tensors.items() if size > EMBEDDED_LIMIT and x.nbytes > _SMALL}
    previous = target.with_name(f"{target.name}.previous")
    with replacing(target) as draft:
        data, superseded = (
            target.with_name(f"{target.name}.{_digest(large)}.data"),
            _data_of(target),
        )
        with ExitStack() as first, draft.open("wb") as file:
            if large:
                _write_data(model, large, first.enter_context(replacing(data)))
            _stream(model, {k: x for k, x in tensors.items() if k not in large}, file)
            file.flush()
            flush(draft)
        if place_companion:
            if target.exists() and not filecmp.cmp(target, draft, shallow=False):
                target.replace(previous)
            try:
                place_companion()
            except OSError:
                with suppress(FileNotFoundError):
                    previous.replace(target)
                raise
    with accessing("tidy up beside", target):
        if place_companion:
            previous.unlink(missing_ok=True)
        for old in superseded - {data}:
            if not any(_names(other, old) for other in target.parent.iterdir()):
                old.unlink(missing_ok=True)


def _data_of(target: Path) -> set[Path]:
    """The external data of an earlier write to the same path."""
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{16}}\.data")
    neighbours = target.parent.iterdir() if target.is_file() else ()
    return {path for path in neighbours if pattern.fullmatch(path.name) and _names(target, path)}


def _names(model: Path, data: Path) -> bool:
    """Whether this file may be a model that needs the data."""
    try:
        if not (model.is_file() and 0 < model.stat().st_size < 2**31) or model.suffix == ".data":
            return False
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(os.fsencode(data.name)) >= 0
    except OSError:
        return True


def _digest(tensors: Mapping[str, NDArray]) -> str:
    digest = hashlib.sha256()
    for name, x in tensors.items():
        digest.update(f"{name} {x.nbytes} ".encode())
        digest.update(_parts(name, x)[1].data)
    return digest.hexdigest()[:16]


def _parts(name: str, x: NDArray) -> tuple[onnx.TensorProto, NDArray]:
    """A tensor without its raw data, and those bytes."""
    from onnx import numpy_helper

    if x.itemsize > 1 and not x.dtype.hasobject:
        tensor = numpy_helper.from_array(np.empty(0, x.dtype), name)
        tensor.dims[:], raw = x.shape, np.ravel(x).view(np.uint8)
    else:  # it may be packed, or text
        tensor = numpy_helper.from_array(x, name)
        raw = np.frombuffer(tensor.raw_data, np.uint8)
    tensor.ClearField("raw_data")
    return tensor, raw


def _write_data(model: onnx.ModelProto, tensors: Mapping[str, NDArray], path: Path) -> None:
    with path.open("wb") as data:
        for name, x in tensors.items():
            tensor, raw = _parts(name, x)
            offset = data.seek(-data.tell() % _ALIGNMENT, os.SEEK_CUR)
            entries = {"location": path.name, "offset": offset, "length": data.write(raw.data)}
            tensor.data_location = tensor.EXTERNAL
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
            model.graph.initializer.append(tensor)


def _stream(model: onnx.ModelProto, tensors: Mapping[str, NDArray], file: BinaryIO) -> None:
    """Protobuf would hold three copies of the tensors to serialize them, so we frame them."""

    def framed() -> Iterator[tuple[bytes, NDArray]]:
        for name, x in tensors.items():
            tensor, raw = _parts(name, x)
            head = tensor.SerializeToString() + _field(_RAW_DATA, len(raw)) * (
                not x.dtype.hasobject
            )
            yield _field(_INITIALIZER, len(head) + len(raw)) + head, raw

    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    size = len(graph) + sum(len(head) + len(raw) for head, raw in framed())
    file.write(model.SerializeToString() + _field(_GRAPH, size) + graph)
    for head, raw in framed():
        file.write(head)
        file.write(raw.data)


def _field(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a message: a tag, then the size in groups of seven bits."""
    *more, last = (size >> shift & 127 for shift in range(0, max(size.bit_length(), 1), 7))
    return bytes([number << 3 | 2, *(group | 128 for group in more), last])
