"""Saved executables: a zip file of `about.json`, `program` and, if asked for, `model.pickle`.

The program is a cache entry. If it is not what the model compiles to now, it is compiled afresh,
so a file stays good in later releases.
"""

from __future__ import annotations

import json
import pickle
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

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
                archive.writestr("model.pickle", pickle.dumps(parts))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise Error(
                    f"The model cannot be pickled ({error}). Pass export_model=False."
                ) from None


def read(filename: Filename, name: str) -> tuple[list[int] | None, bytes]:
    """The random state, and the member with this name, if there is one."""
    with opened_archive(path := _path_of(filename), "an executable that tilegrad saved") as archive:

        def content(name: str, most_bytes: int) -> bytes:
            if (size := archive.getinfo(name).file_size) > most_bytes:
                raise ValueError(f"its {name} would unpack to {size:,} bytes")
            require_memory(size, str(path))
            with archive.open(name) as member:
                return member.read(size)

        about = json.loads(content("about.json", _MOST_ABOUT_BYTES))
        if about["format"] > FORMAT:
            raise UsageError(
                f"version mismatch: tilegrad {about['tilegrad']} saved {filename}. Upgrade."
            )
        state = about.get("rng_state")
        if state and [type(n) is int and 0 <= n < 2**63 for n in state] != [True, True]:
            raise ValueError("its random state is not two whole numbers")
        most_bytes = _MOST_GROWTH * path.stat().st_size
        return state, content(name, most_bytes) if name in archive.namelist() else b""


def read_parts(filename: Filename) -> tuple[Any, Any, Any, Any]:
    if not (pickled := read(filename, "model.pickle")[1]):
        raise UsageError(f"{filename} was saved with export_model=False. Use loadExecutable.")
    try:
        model, optimizer, options, own_state = pickle.loads(pickled)
    except Exception as error:  # the pickle decides what runs
        raise Error(
            f"The model in {filename} cannot be unpickled ({type(error).__name__}: {error}). "
            "Import or define its classes first, or build it and use loadExecutable."
        ) from error
    return model, optimizer, options, own_state
