"""Reads files up to a limit, and replaces them whole. docs/files.md has the promises."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilegrad_compiler.errors import Error

StrPath = str | os.PathLike[str]

_CHUNK = 2**20
_DRAFT, _ABANDONED_AFTER_SECONDS = ".tilegrad-draft-", 24 * 3600


class FileError(Error, OSError):
    """The system refuses to read or write a file."""


class MissingFileError(FileError, FileNotFoundError):
    """A file, or its folder, does not exist."""


@contextmanager
def accessing(verb: str, path: object) -> Iterator[None]:
    """Turns the system's refusals into errors of ours that name the file."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"Cannot {verb} {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise Error(f"Cannot {verb} {path}: there is not enough memory.") from None


def read_whole(path: StrPath, most_bytes: int) -> bytearray:
    """Counts as it reads, since a pipe or a device does not tell its size."""
    with accessing("read", path), Path(path).open("rb") as file:
        data, size = bytearray(), os.fstat(file.fileno()).st_size
        while max(size, len(data)) <= most_bytes:
            if not (chunk := file.read(_CHUNK)):
                return data
            data += chunk
    raise Error(f"{path} is larger than {most_bytes:,} bytes, the limit for such a file.")


def read_text(path: StrPath, most_bytes: int) -> str:
    """Takes what editors write: UTF-8 or UTF-16, with any line ends."""
    data = read_whole(path, most_bytes)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise Error(
            f"Cannot read {path}, which is not UTF-8 text. Save it as that: {error}"
        ) from None
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` if all goes well.

    It lies in a folder of its own, which also catches the temporary files of other libraries.
    """
    target = Path(path)
    with accessing("write", target):
        folder = _draft_folder(target)
        try:
            (draft := Path(folder, target.name)).touch()
            permissions = (target if target.exists() else draft).stat().st_mode
            yield draft
            flush(draft)
            with suppress(PermissionError):  # some file systems have none
                draft.chmod(permissions)
            draft.replace(target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("rb") as written:
        os.fsync(written.fileno())


def write_whole(path: StrPath, data: bytes) -> None:
    """Also makes the folder."""
    with accessing("write", path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(data)


def check_writable(path: StrPath) -> None:
    """For a file that is written only after long work."""
    with accessing("write", path):
        os.rmdir(_draft_folder(Path(path)))


def _draft_folder(target: Path) -> str:
    if target.exists() and not target.is_file():
        raise FileError(f"Cannot write {target}: it is a folder or a device, not a file.")
    _remove_abandoned_drafts(target.parent)
    return tempfile.mkdtemp(prefix=_DRAFT, dir=target.parent)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of killed processes. Age tells, since a lock would not reach other machines."""
    for draft in folder.glob(f"{_DRAFT}*"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(draft)
