"""Gives an export's inputs and outputs the user's names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tilegrad_compiler.errors import InvalidValueError


def paired(own: Sequence[str], given: Sequence[str], option: str) -> dict[str, str]:
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given):
        raise InvalidValueError(f"{option} must be a list of names, not {given!r}.")
    if len(given) > len(own):
        raise InvalidValueError(f"{option} has {len(given)} names for {', '.join(own)}.")
    return dict(zip(own, given, strict=False))


def rename(graph: ir.Graph, names: Mapping[str, str]) -> None:
    ends = [*graph.inputs, *graph.outputs]
    new = [names.get(str(x.name), x.name) for x in ends]
    if twice := [name for name, count in Counter(new).items() if count > 1]:
        raise InvalidValueError(
            f"Two of the export's inputs, outputs and weights would be named '{twice[0]}'."
        )
    for x, name in zip(ends, new, strict=True):
        x.name = name
