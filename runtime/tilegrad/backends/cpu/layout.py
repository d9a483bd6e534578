"""What a call binds, for one set of its arguments' shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilegrad.backends.ports import Port, sizes_shown
from tilegrad.native import _native
from tilegrad_compiler.core.shapes import has_symbols
from tilegrad_compiler.errors import Error

_SMALL = 16384  # bytes


class Layout:
    def __init__(
        self,
        arguments: Sequence[Port],
        zeros: Sequence[Port],
        outputs: Sequence[Port],
        shapes: Sequence[Sequence[int]],
    ) -> None:
        self.arguments = [_as_given(*pair) for pair in zip(arguments, shapes, strict=True)]
        sizes = sizes_shown((x.shape for x in arguments), (x.shape for x in self.arguments))
        if sizes is None:
            raise Error(f"A program for {[x.shape for x in arguments]} cannot take {shapes}.")
        self.copied = {x.name: np.zeros(x.shape, x.dtype) for x in self.arguments if _is_small(x)}
        """Small arguments are quicker to copy than to bind."""
        is_all_copied = len(self.copied) == len(arguments)
        self.buffers = _native.Buffers([*self.copied.values()]) if is_all_copied else None
        self.zeros = [x.sized(sizes) or _refuse(x) for x in zeros]
        sized = [y.sized(sizes) for y in outputs]
        self.small = [(y, np.empty(y.shape, y.dtype)) for y in sized if y and _is_small(y)]
        self.large = [y for y in sized if y and not _is_small(y)]
        self.unsized = {i: outputs[i] for i, y in enumerate(sized) if not y}
        """By position, the results that the run allocates."""


def _as_given(port: Port, shape: Sequence[int]) -> Port:
    """Device iterations split a tensor's first axis in two."""
    if not has_symbols(port.shape):
        return port
    if len(shape) < len(port.shape):
        shape = port.shape[0], shape[0] // port.shape[0], *shape[1:]
    return port._replace(shape=tuple(shape))


def _is_small(port: Port) -> bool:
    return bool(math.prod(port.shape) * port.dtype.itemsize <= _SMALL)


def _refuse(port: Port) -> Port:
    raise Error(
        f"A size of {port.name.removesuffix('.before')} depends on the data, so device iterations "
        "cannot hand it on. Use deviceIterations(1), or return a result of a known size."
    )
