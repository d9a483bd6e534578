"""The part of the state file of an optimizer that has no formula here.

Its tensors and numbers are tensors of the file. A note says what each is, and has the other values.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilegrad.frontends.interface import Tensor
from tilegrad.training.optimizers import OptimizerLink
from tilegrad.training.own_numbers import array_of, number_of, tables_of
from tilegrad_compiler.capture.python.holders import ITEMS
from tilegrad_compiler.capture.python.places import Place
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error

NOTE = "tilegrad.optimizer"
_TABLES = ("defaults", "param_groups", "state", "params")
Row = tuple[str, str, str, Any]
"""The start of a name, a key, what is there, and that itself if it is "plain"."""


def _entries(link: OptimizerLink, named: Mapping[str, Tensor]) -> Iterator[tuple[Row, Any]]:
    optimizer, library = link.optimizer, link.frontend.library
    names = {id(x): name for name, x in named.items()}
    for weight, table in optimizer.state.items():
        if id(weight) not in names or not isinstance(table, dict):
            raise _unsaved(optimizer, "state that belongs to no weight of the model")
    for sort, prefix, owner, kind in tables_of(optimizer, names):
        for key, x in kind.read(owner).items():
            if isinstance(x, library.Tensor):
                yield (prefix, key, "tensor", None), link.frontend.to_numpy(x)
            elif (array := array_of(x)) is not None:
                yield (prefix, key, "number", None), array
            elif x is None or type(x) in (bool, str):
                yield (prefix, key, "plain", x), None
            elif sort == "state" or key not in _TABLES:
                flatten(x, (library.Tensor, library.optim.Optimizer), hidden := list[Any]())
                if hidden or sort == "state":
                    raise _unsaved(optimizer, f"a {type(x).__name__} as {key}")


def _unsaved(optimizer: Any, what: str) -> Error:
    return Error(
        f"{type(optimizer).__name__} has {what}, for which the state file has no place. Save the "
        "state_dict() of the model and of the optimizer."
    )


def arrays(link: OptimizerLink, named: Mapping[str, Tensor]) -> dict[str, NDArray]:
    return {_name(row): x for row, x in _entries(link, named) if x is not None}


def note(link: OptimizerLink, named: Mapping[str, Tensor]) -> str:
    return json.dumps([row for row, _ in _entries(link, named)])


def _name(row: Row) -> str:
    return f"optimizer.{row[0]}{row[1]}"


def rows_in(text: str, link: OptimizerLink, named: Mapping[str, Tensor]) -> dict[str, Row]:
    """By name. Raises ValueError if the note is damaged, or is for other weights or groups."""
    groups = range(len(link.optimizer.param_groups))
    prefixes = {"", *(f"{name}." for name in (*groups, *named))}
    rows: list[Row] = [(prefix, key, what, x) for prefix, key, what, x in json.loads(text)]
    for prefix, key, what, x in rows:
        is_known = what in ("tensor", "number", "plain") and not isinstance(x, (list, dict))
        is_free = type(key) is str and (key not in _TABLES or prefix[:-1] in named)
        if not (prefix in prefixes and is_known and is_free):
            raise ValueError
    return {_name(row): row for row in rows}


def restore(
    link: OptimizerLink,
    named: Mapping[str, Tensor],
    rows: Mapping[str, Row],
    state: Mapping[str, NDArray],
) -> None:
    optimizer = link.optimizer
    optimizer.state.clear()
    tables = {prefix: (owner, kind) for _, prefix, owner, kind in tables_of(optimizer, {})}
    for name, (prefix, key, what, x) in rows.items():
        if prefix not in tables:
            tables[prefix] = optimizer.state.setdefault(named[prefix[:-1]], {}), ITEMS
        if what == "tensor":
            x = link.frontend.from_numpy(np.array(state[name]))
            x = x.to(named[prefix[:-1]].device) if x.ndim and prefix[:-1] in named else x
        Place(*tables[prefix], key).write(number_of(state[name]) if what == "number" else x)
