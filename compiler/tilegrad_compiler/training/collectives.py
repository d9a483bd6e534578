"""Exchanges between the processes that train one model together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.interrupts import Scoped
from tilegrad_compiler.operators.host import HostFunction, call_host
from tilegrad_compiler.operators.layout import narrow

Exchange = Callable[[NDArray], NDArray]
BUCKET_BYTES = 25 * 2**20


REHEARSING = Scoped(False)
"""True while one process repeats a step for itself. It then exchanges nothing."""


class Peers(NamedTuple):
    processes: int
    add_up: Exchange
    take_first: Exchange
    agree: Callable[[str], None]
    """Raises in all processes, unless each gives the same lines."""
    join: Callable[[str], None]
    """Is called with what a program exchanges, before that runs."""


class Exchanges:
    """Each waits for the one before, so that all processes make them in the same order.

    The first begins by comparing the contents, in each update: a process may change to another
    program at any time, and the others cannot know.
    """

    def __init__(self, peers: Peers, contents: str) -> None:
        self._agree = partial(peers.agree, contents)
        self._previous: list[Value] = []

    def __call__(self, exchange: Exchange, values: Mapping[str, Value]) -> dict[str, Value]:
        results = {}
        for bucket in _buckets(values):
            flat = op.Concat(*(x.reshape(x.size) for x in bucket.values()), axis=0)
            run = partial(_run, None if self._previous else self._agree, exchange)
            function = HostFunction("An exchange", run, [Value(flat.shape, flat.dtype)])
            (flat,) = call_host(function, flat, *self._previous)
            self._previous = [narrow(flat, 0, 0, 0)]
            ends = accumulate(fixed(x.size) for x in bucket.values())
            for (name, x), end in zip(bucket.items(), ends, strict=True):
                results[name] = narrow(flat, 0, end - fixed(x.size), end).reshape(*x.shape)
        return {name: results[name] for name in values}


def _run(
    agree: Callable[[], None] | None, exchange: Exchange, x: NDArray, *_: NDArray
) -> list[NDArray]:
    if REHEARSING.get():
        return [x]
    if agree:
        agree()
    return [exchange(x)]


def _buckets(values: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
    filling: dict[object, dict[str, Value]] = defaultdict(dict)
    for name, x in sorted(values.items()):  # two programs may have met them in another order
        filling[x.dtype][name] = x
        if sum(fixed(y.size) for y in filling[x.dtype].values()) * x.dtype.itemsize >= BUCKET_BYTES:
            yield filling.pop(x.dtype)
    yield from filling.values()
