"""Reports as JSON. A file holds one, or a list with one for each program of a script."""

from __future__ import annotations

import json
from dataclasses import MISSING, asdict, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import StrPath, read_text
from tilegrad_sim.report.findings import Findings

Kind = TypeVar("Kind", bound=Findings)
_MOST_BYTES = 2**30
_MOST = 1e30  # so that nothing computed from the numbers overflows
_types_of = cache(get_type_hints)


def as_data(report: Findings) -> dict[str, Any]:
    """For `json.dumps`."""
    return {"verdict": report.verdict, **asdict(report)}


def read_reports(path: StrPath, kind: type[Kind]) -> list[Kind]:
    """Keys that the file's release lacked get their defaults, and unknown ones are left out."""
    text = read_text(path, _MOST_BYTES)
    try:
        data = json.loads(text)
        reports = [_typed(x, kind, "report") for x in (data if isinstance(data, list) else [data])]
        if not (reports and all(x.memory and x.tile_bytes for x in reports)):
            raise ValueError("it has no IPU's memory")
    except (RecursionError, ValueError) as error:
        raise Error(f"{path} is not a report that was saved as .json: {error}.") from None
    return reports


def _typed(data: Any, kind: Any, where: str) -> Any:
    """Raises ValueError unless the data has the form of the type."""
    container, members = get_origin(kind), get_args(kind)
    if isinstance(data, dict) and isinstance(kind, type) and is_dataclass(kind):
        for field in fields(kind):
            if field.name not in data and field.default is field.default_factory is MISSING:
                raise ValueError(f"{where} has no {field.name}")
        given = ((name, each) for name, each in _types_of(kind).items() if name in data)
        return kind(**{name: _typed(data[name], each, f"{where}.{name}") for name, each in given})
    if isinstance(data, dict) and container is dict:
        return {key: _typed(x, members[1], where) for key, x in data.items()}
    if isinstance(data, list) and container is list:
        return [_typed(x, members[0], where) for x in data]
    if isinstance(data, list) and container is tuple and len(data) == len(members):
        return tuple(_typed(x, each, where) for x, each in zip(data, members, strict=True))
    if kind in (int, float) and type(data) in (int, float) and abs(data) < _MOST:
        return kind(data)
    if kind in (str, bool) and type(data) is kind:
        return data
    raise ValueError(f"{where} cannot be {json.dumps(data):.40}")
