"""A program takes its tensors to be apart. This refuses those whose shared memory would show."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error


class Memory:
    """Named arrays, ordered by address."""

    def __init__(self, arrays: Mapping[str, NDArray]) -> None:
        self._arrays = arrays
        self._spans = sorted((*_span(x), name) for name, x in arrays.items() if x.size)
        self._starts = [start for start, _, _ in self._spans]
        self._furthest = list(accumulate((end for _, end, _ in self._spans), max))

    def may_share(self, tensor: Any) -> bool:
        """A quick test, which is sure only if it says no."""
        start = tensor.data_ptr()
        i = bisect_left(self._starts, start + tensor.nbytes)
        return not tensor.is_contiguous() or (i > 0 and self._furthest[i - 1] > start)

    def sharing(self, array: NDArray) -> Iterator[str]:
        start, end = _span(array)
        i = bisect_left(self._starts, end)
        while (i := i - 1) >= 0 and self._furthest[i] > start:
            if np.shares_memory(_layout(array), _layout(self._arrays[name := self._spans[i][2]])):
                yield name

    def require_apart(
        self, written: Collection[str], others: Collection[str] | None = None
    ) -> None:
        """Each that is written, from `others` or else from all."""
        for name in self._arrays.keys() & written:
            for other in self.sharing(self._arrays[name]):
                if other != name and (others is None or other in others):
                    raise overlap_error(name, other)


def _layout(x: Any) -> NDArray:
    return x if isinstance(x, np.ndarray) else x.layout  # which is on a GPU


def _span(x: NDArray) -> tuple[int, int]:
    return byte_bounds(_layout(x))


def overlap_error(written: str, other: str) -> Error:
    return Error(
        f"{written} shares memory with {other}, and the step writes to it. Tie weights by using "
        "one Parameter in both places, as in F.linear(x, encoder.weight.t()). Otherwise make one "
        "of them a clone().",
        current_origin({}).source,
    )
