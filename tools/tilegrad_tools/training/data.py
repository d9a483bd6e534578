"""Holds the arrays of an .npz file against a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilegrad import Error
from tilegrad_compiler.core.dtypes import NDArray, category
from tilegrad_compiler.core.values import Value
from tilegrad_tools.training import npz


def columns(
    path: Path, inputs: Mapping[str, Value], keys: Sequence[str], target: str | None
) -> list[NDArray]:
    """An array for each input, in its type, and then the targets. Shapes are checked first."""
    arrays, keys = npz.types_in(path), keys or list(inputs)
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
        if x.dtype.hasobject:
            raise Error(
                f"{path} must hold plain arrays, but '{key}' is a pickle, which is never read."
            )
        if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
            raise Error(f"The array '{key}' must hold numbers, with one row for each sample.")
        if x.shape[0] != first.shape[0]:
            raise Error(
                f"The array '{key}' has {x.shape[0]} samples, but '{keys[0]}' has {first.shape[0]}."
            )
    for key, (name, like) in zip(keys, inputs.items(), strict=True):
        _check_fit(key, arrays[key], name, like)
    loaded = npz.read(path, {*keys, target})
    is_float = arrays[target].dtype.kind == "f"
    targets = loaded[target].astype(np.float64 if is_float else np.int64, copy=False)
    pairs = zip(keys, inputs.items(), strict=True)
    return [*(_converted(key, loaded[key], *declared) for key, declared in pairs), targets]


def _check_fit(key: str, x: Value, name: str, like: Value) -> None:
    sizes = zip(like.shape[1:], x.shape[1:], strict=False)
    fits = x.ndim == like.ndim and all(a == b or not isinstance(a, int) for a, b in sizes)
    if (like.ndim and not fits) or (x.dtype.kind == "f" and category(like.dtype) < 2):
        raise Error(f"The input '{name}' is {like}, but '{key}' is {x}.")


def _converted(key: str, x: NDArray, name: str, like: Value) -> NDArray:
    with np.errstate(over="ignore"):
        converted = x.astype(like.dtype, copy=False)
    if converted is not x and not (
        np.array_equal(np.isinf(converted), np.isinf(x))
        if category(like.dtype) == 2
        else np.array_equal(converted, x)
    ):
        raise Error(f"The values of '{key}' do not fit the input '{name}', which is {like.dtype}.")
    return converted
