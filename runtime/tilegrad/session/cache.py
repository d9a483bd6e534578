"""Keeps lowered programs on disk, by a hash of all that decides them.

The model is traced every time, so no change to it can go unseen. What is saved is the passes.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import onnx_ir as ir
import onnxruntime

from tilegrad.backends.image import Image
from tilegrad.interchange.writing import replacing
from tilegrad.logs import logger
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.values import Array, Step, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import steps_of, value_of

_DIGEST_SIZE = hashlib.sha256().digest_size


class _CallsHost(Exception):
    """A Python function cannot be stored."""


@cache
def _version() -> str:
    """Of the very code, so that an edited checkout is another version too."""
    digest = hashlib.sha256(onnxruntime.__version__.encode())
    for name in ("tilegrad", "tilegrad_compiler"):
        for path in sorted(Path(str(sys.modules[name].__file__)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _described(
    inputs: Iterable[Value], steps: Sequence[Step], outputs: Iterable[Value]
) -> Iterator[object]:
    numbers: dict[Value | None, int] = {x: i for i, x in enumerate((None, *inputs))}
    yield list(numbers)
    for step in steps:
        if step.operator.name == "HostCall":
            raise _CallsHost
        yield step.operator.name, tuple(step.origin)
        for x in step.inputs:
            yield numbers[x] if x in numbers else (x, hashlib.sha256(_bytes_of(x)).digest())
        for name, attribute in sorted(step.attributes.items()):
            yield name, attribute
            if isinstance(attribute, Routine):
                yield from _described(attribute.inputs, attribute.steps, attribute.outputs)
        for y in step.outputs:
            numbers[y] = len(numbers)
    yield [numbers[y] for y in outputs]


def _bytes_of(constant: Value | None) -> bytes:
    assert isinstance(constant, Array)
    return constant.data.tobytes()


def key_of(graph: ir.Graph, *settings: object) -> str | None:
    """None for a graph that calls the host."""
    names = [x.name for x in (*graph.inputs, *graph.outputs)]
    parts = _described(map(value_of, graph.inputs), steps_of(graph), map(value_of, graph.outputs))
    try:
        return hashlib.sha256(repr([_version(), settings, names, *parts]).encode()).hexdigest()
    except _CallsHost:
        return None


def sealed(key: str, image: Image) -> bytes:
    payload = image.to_bytes()
    return hashlib.sha256(key.encode() + payload).digest() + payload


def unsealed(key: str, entry: bytes) -> Image | None:
    """None if the entry is damaged, or another key's."""
    digest, payload = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
    is_whole = digest == hashlib.sha256(key.encode() + payload).digest()
    return Image.from_bytes(payload) if is_whole else None


def read_entry(folder: str, key: str) -> Image | None:
    try:
        return unsealed(key, Path(folder, f"{key}.tilegrad").read_bytes())
    except OSError:
        return None


def write_entry(folder: str, key: str, image: Image) -> None:
    try:
        write_whole(Path(folder, f"{key}.tilegrad"), sealed(key, image))
    except (OSError, Error) as error:
        logger.warning("The compiled program could not be cached: %s", error)


def write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(data)
