"""Reads an .npz file, and holds it against a model's inputs."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilegrad import Error
from tilegrad_compiler.core.dtypes import NDArray, category
from tilegrad_compiler.core.values import Value


def read_arrays(path: Path) -> dict[str, NDArray]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise Error(f"{path} is not an .npz file, or is cut short.")
        with np.load(path, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{path} does not hold plain arrays: {error}") from None


def columns(
    path: Path, inputs: Mapping[str, Value], keys: Sequence[str], target: str | None
) -> list[NDArray]:
    """An array for each input, in its type, and then the targets."""
    arrays, keys = read_arrays(path), keys or list(inputs)
    has = f"{path} has {', '.join(map(repr, arrays)) or 'no arrays'}"
    if len(keys) != len(inputs):
        raise Error(f"The model has {len(inputs)} inputs, but --input names {len(keys)}.")
    for name, key in zip(inputs, keys, strict=True):
        if key not in arrays:
            raise Error(f"No array '{key}' for the input '{name}': {has}. Choose one with --input.")
    others = [key for key in arrays if key not in keys]
    if target is None and len(others) != 1:
        raise Error(f"Cannot tell which array is the target: {has}. Choose one with --target.")
    if (target := target or others[0]) not in arrays:
        raise Error(f"No array '{target}' for the target: {has}.")
    for key in (*keys, target):
        x, first = arrays[key], arrays[keys[0] if keys else target]
        if x.dtype.kind not in "biuf" or not x.ndim or not len(x):
            raise Error(f"The array '{key}' must hold numbers, with one row for each sample.")
        if len(x) != len(first):
            raise Error(
                f"The array '{key}' has {len(x)} samples, but '{keys[0]}' has {len(first)}."
            )
    targets = arrays[target].astype(np.float64 if arrays[target].dtype.kind == "f" else np.int64)
    pairs = zip(keys, inputs.items(), strict=True)
    return [*(_fitted(key, arrays[key], *declared) for key, declared in pairs), targets]


def _fitted(key: str, x: NDArray, name: str, like: Value) -> NDArray:
    sizes = zip(like.shape[1:], x.shape[1:], strict=False)
    fits = x.ndim == like.ndim and all(a == b or not isinstance(a, int) for a, b in sizes)
    if (like.ndim and not fits) or category(x.dtype) > max(category(like.dtype), 1):
        raise Error(f"The input '{name}' is {like}, but '{key}' is {Value(x.shape, x.dtype)}.")
    converted = x.astype(like.dtype, copy=False)
    if category(like.dtype) < 2 and not np.array_equal(converted, x):
        raise Error(f"The values of '{key}' do not fit the input '{name}', which is {like.dtype}.")
    return converted
