"""Saved executables: a zip file of `about.json`, `program` and, if asked for, `model.pickle`.

The program is a cache entry. If it is not what the model compiles to now, it is compiled afresh,
so a file stays good in later releases.
"""

from __future__ import annotations

import json
import pickle
import zipfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from tilegrad.poptorch.enums import ConnectionType
from tilegrad.poptorch.options import Options
from tilegrad.storage.archives import opened_archive
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath, accessing, replacing
from tilegrad_compiler.memory import require_memory

if TYPE_CHECKING:
    from tilegrad.poptorch.executor import PoplarExecutor

FORMAT = 1
Filename = StrPath
_MOST_ABOUT_BYTES = 2**20
_MOST_GROWTH = 100  # `save` compresses nothing, but someone may pack the file again


def _path_of(filename: Filename) -> Path:
    return Path(filename, "model.poptorch") if Path(filename).is_dir() else Path(filename)


def save(
    executor: PoplarExecutor, filename: Filename, export_model: bool, save_rng_state: bool
) -> None:
    from tilegrad.jit import disk_cache as cache

    session, link = executor._open(), executor._link
    entry = session.saved_entry
    if session.variants and (variant := session.variants[0][1]).key:
        entry = cache.sealed(variant.key, variant.executable.image)
    about = {"format": FORMAT, "tilegrad": version("tilegrad")}
    about["rng_state"] = executor.rng_state if save_rng_state else None
    with accessing("write", path := _path_of(filename)):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr("about.json", json.dumps(about))
        archive.writestr("program", entry)
        if export_model:
            parts = executor.model, link and link.optimizer, executor.options, session.stores.own
            try:
                archive.writestr("model.pickle", pickle.dumps(parts))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise Error(
                    f"The model cannot be pickled ({error}). Pass export_model=False."
                ) from None


def _read(filename: Filename, name: str) -> tuple[list[int] | None, bytes]:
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


def install(executor: PoplarExecutor, filename: Filename) -> None:
    rng_state, program = _read(filename, "program")
    executor._open().saved_entry = program or b"none"
    executor._is_attached = executor.options.connection_type != ConnectionType.Never
    if rng_state:
        executor.rng_state = rng_state


def load(
    filename: Filename, edit_opts_fn: Callable[[Options], object] | None = None
) -> PoplarExecutor:
    """The executor that `save` or `compileAndExport` wrote.

    This unpickles the model, which can run any code, so load only a file that you trust.
    """
    from tilegrad.poptorch.executor import PoplarExecutor

    if not (pickled := _read(filename, "model.pickle")[1]):
        raise UsageError(f"{filename} was saved with export_model=False. Use loadExecutable.")
    try:
        model, optimizer, frozen, own_state = pickle.loads(pickled)
    except Exception as error:  # the pickle decides what runs
        raise Error(
            f"The model in {filename} cannot be unpickled ({type(error).__name__}: {error}). "
            "Import or define its classes first, or build it and use loadExecutable."
        ) from error
    options = frozen.clone()
    if options.offline_target:
        options._set("offline_target", False).connectionType(ConnectionType.Always)
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(model, options, optimizer is not None, optimizer)
    executor._open().stores.own.update(own_state)
    install(executor, filename)
    return executor
