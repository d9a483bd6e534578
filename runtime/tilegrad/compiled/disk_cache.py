"""Keeps lowered programs on disk, by a hash of all that decides them.

The model is traced every time, so no change to it can go unseen. What is saved is the passes.
"""

from __future__ import annotations

import hashlib
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnx_ir as ir
import onnxruntime

from tilegrad.backends.image import Image
from tilegrad.logs import logger
from tilegrad_compiler.core.routines import calls_host, describe, inner_steps
from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import read_whole, write_whole
from tilegrad_compiler.graph.nodes import steps_of, value_of

_DIGEST_SIZE = hashlib.sha256().digest_size
_MOST_BYTES = 2**31  # protobuf stops there


@cache
def _version() -> str:
    """Of the very code, so that an edited checkout is another version too."""
    digest = hashlib.sha256(onnxruntime.__version__.encode())
    for name in ("tilegrad", "tilegrad_compiler"):
        for path in sorted(Path(str(sys.modules[name].__file__)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(graph: ir.Graph, *settings: object) -> str | None:
    """None for a graph that calls the host, since a Python function cannot be stored."""
    steps, names = steps_of(graph), [x.name for x in (*graph.inputs, *graph.outputs)]
    if any(map(calls_host, steps)):
        return None
    structure, constants = describe(
        [value_of(x) for x in graph.inputs], steps, map(value_of, graph.outputs)
    )
    origins = [tuple(inner.origin) for step in steps for inner in (step, *inner_steps(step))]
    digest = hashlib.sha256(repr([_version(), settings, names, structure, origins]).encode())
    for constant in constants:
        digest.update(constant.data.tobytes())
    return digest.hexdigest()


def _seal(key: str, payload: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return digest.digest()


def sealed(key: str | None, image: Image) -> bytes:
    """Nothing, for a program that calls the host."""
    if key is None or image.call_sites:
        return b""
    payload = image.to_bytes()
    return _seal(key, payload) + payload


def _unsealed(key: str, entry: bytes | bytearray) -> Image | None:
    """None if the entry is damaged, or another key's."""
    payload = memoryview(entry)[_DIGEST_SIZE:]
    return Image.from_bytes(bytes(payload)) if entry.startswith(_seal(key, payload)) else None


@dataclass
class DiskCache:
    folder: str | None = None
    given: bytes = b""
    """An entry from a saved executable."""

    def get(self, key: str | None) -> Image | None:
        image = _unsealed(key, self.given) if key else None
        if key and self.folder and not image:
            with suppress(Error):
                return _unsealed(key, read_whole(Path(self.folder, f"{key}.tilegrad"), _MOST_BYTES))
        return image

    def put(self, key: str | None, image: Image) -> Image:
        """Needs no lock: processes that race write the same program, and each writes it whole."""
        try:
            if self.folder and (entry := sealed(key, image)):
                write_whole(Path(self.folder, f"{key}.tilegrad"), entry)
        except Error as error:
            logger.warning("The compiled program could not be cached: %s", error)
        return image
