"""How much a file may ask for. A few bytes can ask for anything. docs/files.md lists these."""

from __future__ import annotations

import math

from tilegrad_compiler.core.shapes import Dim, Symbol
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.memory import require_memory

FILE_BYTES = 2**31 - 1
"""Protobuf's own limit. External data does not count."""
NODES = 500_000
NESTING = 64
"""Of functions and subgraphs."""
TURNS = 50_000
"""Of whatever is unrolled. Those of nested loops multiply."""
ELEMENTS, RANK = 2**40, 64
TABLE = 2**27
"""The elements of a table that is worked out for a node, such as a `Range`."""


def at_most(limit: int, count: float, what: str) -> int:
    if count > limit:
        asked = f"{count:,}" if count < 10**20 else "countless"
        raise Error(f"The model asks for {asked} {what}, and the limit is {limit:,}.")
    return int(count)


def table(count: Dim) -> None:
    """The data decides a symbol, and not the file."""
    if not isinstance(count, Symbol):
        at_most(TABLE, count, "elements in a table")


def check_tensor(x: Value, is_computed: bool) -> None:
    """One that is only traced may be too large for this machine, as in an estimate."""
    at_most(RANK, x.ndim, "dimensions in a tensor")
    sizes = [n for n in x.shape if isinstance(n, int)]
    if min(sizes, default=0) < 0:
        raise Error(f"The model asks for a tensor of a negative size, {x}.")
    at_most(ELEMENTS, math.prod(filter(None, sizes)), "elements in a tensor")
    if is_computed:
        require_memory(math.prod(sizes) * x.dtype.itemsize, f"A tensor of {x}")
