"""Opens zip files that may be damaged: saved executables and .npz data."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import StrPath, accessing

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OverflowError, TypeError, ValueError)


@contextmanager
def opened_archive(path: StrPath, kind: str) -> Iterator[zipfile.ZipFile]:
    """A failure to parse, also in the caller's block, says that the file is not of this `kind`."""
    try:
        with accessing("read", path), Path(path).open("rb") as file:
            if not Path(path).is_file():  # zipfile would look for the end of an endless device
                raise ValueError("it is no regular file")
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():  # other methods unpack without a bound
                    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        raise ValueError(f"{member.filename} is compressed, but not by deflate")
                yield archive
    except Error:
        raise
    except (*_DAMAGE, RuntimeError) as error:  # the last is zipfile's for encryption and the like
        raise Error(f"{path} is damaged, or is not {kind}: {error}") from None
