"""Saved executables: a zip file of `about.json`, `program` and, if asked for, `model.pickle`.

The program is a cache entry. If it is not what the model compiles to now, it is compiled afresh,
so a file stays good in later releases.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilegrad.enums import ConnectionType
from tilegrad.options import Options
from tilegrad_compiler.errors import Error, UsageError

if TYPE_CHECKING:
    from tilegrad.executor import PoplarExecutor

FORMAT = 1
Filename = str | os.PathLike[str]


def _path_of(filename: Filename) -> Path:
    return Path(filename, "model.poptorch") if Path(filename).is_dir() else Path(filename)


def save(
    executor: PoplarExecutor, filename: Filename, export_model: bool, save_rng_state: bool
) -> None:
    from tilegrad.session import cache

    session, link = executor._open(), executor._link
    entry = session.saved_entry
    if session.variants and (variant := session.variants[0][1]).key:
        entry = cache.sealed(variant.key, variant.executable.image)
    about = {"format": FORMAT, "tilegrad": version("tilegrad")}
    about["rng_state"] = executor.rng_state if save_rng_state else None
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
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
    cache.write_whole(_path_of(filename), data.getvalue())


def _members(filename: Filename, *wanted: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    try:
        with zipfile.ZipFile(_path_of(filename)) as archive:
            about = json.loads(archive.read("about.json"))
            if about["format"] > FORMAT:
                raise UsageError(
                    f"version mismatch: tilegrad {about['tilegrad']} saved {filename}. Upgrade."
                )
            return about, {
                name: archive.read(name) for name in wanted if name in archive.namelist()
            }
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError) as error:
        raise Error(
            f"{filename} is damaged, or is not an executable that tilegrad saved: {error}"
        ) from None


def install(executor: PoplarExecutor, filename: Filename) -> None:
    about, members = _members(filename, "program")
    executor._open().saved_entry = members.get("program") or b"none"
    executor._is_attached = executor.options.connection_type != ConnectionType.Never
    if about.get("rng_state"):
        executor.rng_state = about["rng_state"]


def load(
    filename: Filename, edit_opts_fn: Callable[[Options], object] | None = None
) -> PoplarExecutor:
    """The executor that `save` or `compileAndExport` wrote. This unpickles, so trust the file."""
    from tilegrad.executor import PoplarExecutor

    if not (pickled := _members(filename, "model.pickle")[1].get("model.pickle")):
        raise UsageError(f"{filename} was saved with export_model=False. Use loadExecutable.")
    model, optimizer, frozen, own_state = pickle.loads(pickled)
    options = frozen.clone()
    if options.offline_target:
        options._set("offline_target", False).connectionType(ConnectionType.Always)
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(model, options, optimizer is not None, optimizer)
    executor._open().stores.own.update(own_state)
    install(executor, filename)
    return executor
