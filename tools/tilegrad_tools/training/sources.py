"""Each kind of data file, as named arrays with a row for each sample."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from tilegrad import Error
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.files import accessing
from tilegrad_compiler.memory import require_memory
from tilegrad_tools.training import delimited, images, npz


class Source(NamedTuple):
    names: list[str]
    type_of: Callable[[str], Value]
    """Does not unpack what may be huge."""
    read: Callable[[Collection[str]], dict[str, NDArray]]
    is_table: bool = False
    """Whether columns may stand side by side for one input."""
    row_name: Callable[[int], str] = "row {}".format


def opened(path: Path, inputs: Mapping[str, Value], how: images.Preparation) -> Source:
    with accessing("read", path), _needing_the_extra(path):
        if path.is_dir():
            if files := sorted(path.glob("[!.]*.npy")):
                return _of({x.stem: partial(npy, x) for x in files})
            return _pictures(path, inputs, how)
        if (suffix := path.suffix.lower()) in (".csv", ".tsv", ".txt"):
            columns, lines = delimited.read(path)
            return _of(columns, True)._replace(row_name=lambda i: f"line {lines[i]}")
        if suffix in (".parquet", ".pq"):
            return _parquet(path)
        if suffix == ".npy":
            if fields := (x := npy(path)).dtype.names:
                return _of({key: partial(x.__getitem__, key) for key in fields}, True)
            return _of({next(iter(inputs), "x"): lambda: x})
    types = npz.types_in(path)
    return Source(list(types), types.__getitem__, partial(npz.read, path))


def npy(path: Path) -> NDArray:
    with accessing("read", path):
        try:
            return np.lib.format.open_memmap(path, "r")
        except (LookupError, OverflowError, SyntaxError, TokenError, ValueError) as error:
            raise Error(
                f"{path} is damaged, or is not an .npy file of a plain array: {error}"
            ) from None


@contextmanager
def _needing_the_extra(path: Path) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(f"Reading {path} needs {error.name}: pip install 'tilegrad[data]'.") from None


def _of(makers: Mapping[str, Callable[[], NDArray]], is_table: bool = False) -> Source:
    """A column is made when it is asked for, so a fault in an unused one does no harm."""
    made = cache(lambda key: np.asarray(makers[key]()))
    return Source(
        list(makers),
        lambda key: Array(made(key)),
        lambda keys: {k: made(k) for k in keys},
        is_table,
    )


def _pictures(folder: Path, inputs: Mapping[str, Value], how: images.Preparation) -> Source:
    files = images.files_in(folder)
    if len(inputs) != 1:
        raise Error(f"A folder of images feeds one input, and the model has {len(inputs)}.")
    ((name, like),) = inputs.items()
    labels = np.array([x.relative_to(folder).parts[0] for x in files])
    source = _of({name: partial(images.read, files, like, how), "folder": lambda: labels})
    return source._replace(row_name=lambda i: str(files[i]))


def _parquet(path: Path) -> Source:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        require_memory(sum(group.total_byte_size for group in groups), f"The columns of {path}")
        table = file.read()
    except pyarrow.ArrowException as error:
        raise Error(f"{path} is damaged, or is not a Parquet file: {error}") from None

    def column(name: str) -> NDArray:
        cells: Any = table[name].combine_chunks()
        if cells.null_count:
            row = cells.is_null().index(True).as_py()
            raise Error(f"The column '{name}' of {path} has no value in row {row}.")
        if (x := cells.to_numpy(zero_copy_only=False)).dtype != object:
            return np.asarray(x)
        try:
            x = np.array(cells.to_pylist())
        except ValueError:
            raise Error(f"The lists in the column '{name}' differ in length. Pad them.") from None
        if x.dtype == object:
            raise Error(f"The column '{name}' of {path} has gaps, or neither numbers nor text.")
        return x

    names = (name for name in table.column_names if not name.startswith("__index_level_"))
    return _of({name: partial(column, name) for name in names}, True)
