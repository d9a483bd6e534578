"""Holds the arrays of a data file against a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilegrad import Error
from tilegrad_compiler.core.dtypes import NDArray, category
from tilegrad_compiler.core.values import Array, Value
from tilegrad_tools.training import sources
from tilegrad_tools.training.images import Preparation

_USUAL_TARGETS = ("label", "labels", "target", "targets", "class", "y")


class Column(NamedTuple):
    name: str
    values: NDArray
    path: Path
    row_name: Callable[[int], str]

    def refuse(self, is_bad: NDArray, cause: str) -> None:
        if is_bad.any():
            at = np.unravel_index(is_bad.argmax(), is_bad.shape)
            value, row = self.values[at].tolist(), self.row_name(int(at[0]))
            raise Error(f"'{self.name}' of {self.path} has {value!r} in {row}, {cause}.")


class Samples(NamedTuple):
    inputs: list[NDArray]
    target: Column
    keys: list[str]
    """The arrays that the inputs were made of."""


def read(
    path: Path,
    inputs: Mapping[str, Value],
    keys: Sequence[str],
    target: str | None,
    how: Preparation,
) -> Samples:
    """Shapes are checked first. `target` may also be the path of an .npy file."""
    source, apart = sources.opened(path, inputs, how), {}
    if target and target not in source.names and target.endswith(".npy"):
        apart[target] = sources.npy(Path(target))
    groups, target = _chosen(path, source, list(inputs), keys, target, bool(apart))
    used = [key for group in groups for key in group]
    types = {k: Array(apart[k]) if k in apart else source.type_of(k) for k in (*used, target)}
    first = next(iter(types))
    for key, x in types.items():
        if x.dtype.hasobject:
            raise Error(
                f"{path} must hold plain arrays, but '{key}' is a pickle, which is never read. "
                "Save text with astype(str)."
            )
        if x.dtype.kind not in "biufUS" or not x.ndim or not x.size:
            raise Error(f"The array '{key}' must hold numbers, with one row for each sample.")
        if x.shape[0] != (count := types[first].shape[0]):
            raise Error(f"The array '{key}' has {x.shape[0]} samples, but '{first}' has {count}.")
    if not source.is_table:
        for (key,), (name, like) in zip(groups, inputs.items(), strict=True):
            _check_fit(key, types[key], name, like)
    loaded = source.read(types.keys() - apart) | apart
    columns = {key: Column(key, x, path, source.row_name) for key, x in loaded.items()}
    arrays = []
    for group, (name, like) in zip(groups, inputs.items(), strict=True):
        parts = [_converted(columns[key], name, like) for key in group]
        arrays.append(_side_by_side(parts, group, name, like) if source.is_table else parts[0])
    return Samples(arrays, columns[target], used)


def _chosen(
    path: Path,
    source: sources.Source,
    inputs: Sequence[str],
    keys: Sequence[str],
    target: str | None,
    is_apart: bool,
) -> tuple[list[list[str]], str]:
    """The arrays for each input, and that of the targets."""
    names = source.names
    has = f"{path} has {', '.join(map(repr, names[:20])) or 'no arrays'}" + ", …" * (
        len(names) > 20
    )

    def spelled(key: str) -> str:
        alike = [name for name in names if name.casefold() == key.casefold()]
        return alike[0] if key not in names and len(alike) == 1 else key

    is_spread = source.is_table and len(inputs) == 1
    takes_the_rest = is_spread and not keys and inputs[0] not in names
    keys = [] if takes_the_rest else list(map(spelled, keys or inputs))
    if len(keys) != len(inputs) and not is_spread:
        raise Error(f"The model has {len(inputs)} inputs, but --input names {len(keys)}.")
    for i, key in enumerate(keys):
        if key not in names:
            name = inputs[0 if is_spread else i]
            raise Error(f"No array '{key}' for the input '{name}': {has}. Choose one with --input.")
    others = [key for key in names if key not in keys]
    if target is None:
        usual = [key for key in others if key.lower() in _USUAL_TARGETS and source.is_table]
        if len(found := usual or others) != 1:
            raise Error(f"Cannot tell which array is the target: {has}. Choose one with --target.")
        target = found[0]
    if (target := spelled(target)) not in names and not is_apart:
        raise Error(f"No array '{target}' for the target: {has}.")
    if is_spread:
        return [keys or [key for key in others if key != target]], target
    return [[key] for key in keys], target


def _check_fit(key: str, x: Value, name: str, like: Value) -> None:
    sizes = zip(like.shape[1:], x.shape[1:], strict=False)
    fits = x.ndim == like.ndim and all(a == b or not isinstance(a, int) for a, b in sizes)
    if like.ndim and not fits:
        raise Error(f"The input '{name}' is {like}, but '{key}' is {x}.")


def _side_by_side(parts: Sequence[NDArray], keys: Sequence[str], name: str, like: Value) -> NDArray:
    if len(parts) == 1 and parts[0].ndim == like.ndim:
        _check_fit(keys[0], Array(parts[0]), name, like)
        return parts[0]
    rows = [x.reshape(len(x), -1) for x in parts]
    width, shape = (
        sum(x.shape[1] for x in rows),
        [n if isinstance(n, int) else -1 for n in like.shape[1:]],
    )
    known = math.prod(n for n in shape if n >= 0)
    if (
        not width
        or shape.count(-1) > 1
        or (width % known if -1 in shape else like.ndim and width != known)
    ):
        listed = ", ".join(map(repr, keys[:20])) + ", …" * (len(keys) > 20)
        raise Error(
            f"The input '{name}' is {like}, but the table has {width} numbers for it: {listed}. "
            "Choose the columns with --input."
        )
    return np.hstack(rows).reshape(len(rows[0]), *shape if like.ndim else [width])


def _converted(column: Column, name: str, like: Value) -> NDArray:
    x = column.values
    if x.dtype.kind in "US":
        is_word = np.strings.strip(x.astype(str), "+-.0123456789") != ""
        cause = f"but the input '{name}' needs plain numbers. Convert it, or choose with --input"
        column.refuse(is_word | ~is_word.any(), cause)
    if x.dtype.kind == "f":  # a mask may add -inf
        column.refuse(
            np.isnan(x) | np.isposinf(x),
            "which cannot be trained on. Fill it in, or remove the sample",
        )
        column.refuse(np.isinf(x) & ("mask" not in name.lower()), "which cannot be trained on")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = x.astype(like.dtype, copy=False)
    if converted is not x:
        lost = np.isinf(converted) != np.isinf(x) if category(like.dtype) == 2 else converted != x
        column.refuse(lost, f"so its values do not fit the input '{name}', which is {like.dtype}")
    return converted
