"""Exchanges between the processes that train one model together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.operators.host import HostFunction, call_host
from tilegrad_compiler.operators.layout import narrow

Exchange = Callable[[NDArray], NDArray]
BUCKET_BYTES = 25 * 2**20


class Peers(NamedTuple):
    processes: int
    add_up: Exchange
    take_first: Exchange
    join: Callable[[], None]
    """Is called before a program runs."""


class Exchanges:
    """Each waits for the one before, so that all processes make them in the same order."""

    def __init__(self) -> None:
        self._previous: list[Value] = []

    def __call__(self, exchange: Exchange, values: Mapping[str, Value]) -> dict[str, Value]:
        results = {}
        for bucket in _buckets(values):
            flat = op.Concat(*(x.reshape(x.size) for x in bucket.values()), axis=0)
            function = HostFunction(
                "An exchange", lambda x, *_: [exchange(x)], [Value(flat.shape, flat.dtype)]
            )
            (flat,) = call_host(function, flat, *self._previous)
            self._previous = [narrow(flat, 0, 0, 0)]
            ends = accumulate(fixed(x.size) for x in bucket.values())
            for (name, x), end in zip(bucket.items(), ends, strict=True):
                results[name] = narrow(flat, 0, end - fixed(x.size), end).reshape(*x.shape)
        return results


def _buckets(values: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
    filling: dict[object, dict[str, Value]] = defaultdict(dict)
    for name, x in values.items():
        filling[x.dtype][name] = x
        if sum(fixed(y.size) for y in filling[x.dtype].values()) * x.dtype.itemsize >= BUCKET_BYTES:
            yield filling.pop(x.dtype)
    yield from filling.values()
