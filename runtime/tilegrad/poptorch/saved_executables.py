"""Saved executables: a zip file of `about.json`, `program` and, if asked for, `model.pickle`.

The program is a cache entry. If it is not what the model compiles to now, it is compiled afresh,
so a file stays good in later releases.
"""

from __future__ import annotations

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from tilegrad.storage.archives import opened_archive
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath, accessing, replacing
from tilegrad_compiler.memory import require_memory

FORMAT = 1
Filename = StrPath
_MOST_ABOUT_BYTES = 2**20
_MOST_GROWTH = 100  # `save` compresses nothing, but someone may pack the file again


def _path_of(filename: Filename) -> Path:
    return Path(filename, "model.poptorch") if Path(filename).is_dir() else Path(filename)


def write(filename: Filename, program: bytes, rng_state: list[int] | None, parts: Any) -> None:
    """`parts` are the model, the optimizer, the options and our own state, or None."""
    about = {"format": FORMAT, "tilegrad": version("tilegrad"), "rng_state": rng_state}
    with accessing("write", path := _path_of(filename)):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr("about.json", json.dumps(about))
        archive.writestr("program", program)
        if parts:
            try:
                with archive.open("model.pickle", "w", force_zip64=True) as member:
                    pickle.dump(parts, member)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise Error(
                    f"The model cannot be pickled ({error}). Pass export_model=False."
                ) from None


@contextmanager
def _opened(filename: Filename, name: str) -> Iterator[tuple[list[int] | None, IO[bytes] | None]]:
    """The random state, and the member with this name, if there is one."""
    with opened_archive(path := _path_of(filename), "an executable that tilegrad saved") as archive:

        def member(name: str, most_bytes: int) -> IO[bytes]:
            if (size := archive.getinfo(name).file_size) > most_bytes:
                raise ValueError(f"its {name} would unpack to {size:,} bytes")
            require_memory(size, str(path))
            return archive.open(name)

        about = json.loads(_whole(member("about.json", _MOST_ABOUT_BYTES)))
        if about["format"] > FORMAT:
            raise UsageError(
                f"version mismatch: tilegrad {about['tilegrad']} saved {filename}. Upgrade."
            )
        state = about.get("rng_state")
        if state and [type(n) is int and 0 <= n < 2**63 for n in state] != [True, True]:
            raise ValueError("its random state is not two whole numbers")
        most_bytes = _MOST_GROWTH * path.stat().st_size
        yield state, member(name, most_bytes) if name in archive.namelist() else None


def _pieces(member: IO[bytes]) -> Iterator[bytes]:
    """zipfile bounds only each read by the size that the archive states."""
    return iter(partial(member.read, 2**20), b"")


def _whole(member: IO[bytes]) -> bytes:
    return b"".join(_pieces(member))


def read_program(filename: Filename) -> tuple[list[int] | None, bytes]:
    """With the random state."""
    with _opened(filename, "program") as (state, member):
        return state, _whole(member) if member else b""


def read_parts(filename: Filename, trusted: bool) -> tuple[Any, Any, Any, Any]:
    with _opened(filename, "model.pickle") as (_, member):
        if not member or not sum(map(len, _pieces(member))):  # which also tests its checksum
            raise UsageError(f"{filename} was saved with export_model=False. Use loadExecutable.")
        if not trusted:
            raise UsageError(
                f"The model in {filename} is a pickle, which can run any code. If you trust the "
                "file, pass trusted=True. Or build the model, and use loadExecutable."
            )
        member.seek(0)
        try:
            model, optimizer, options, own_state = pickle.load(member)
        except MemoryError:
            raise
        except Exception as error:  # the pickle decides what runs
            raise Error(
                f"The model in {filename} cannot be unpickled ({type(error).__name__}: {error}). "
                "Import or define its classes first, or build it and use loadExecutable."
            ) from error
    return model, optimizer, options, own_state
