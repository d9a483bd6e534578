"""Records a step as a CUDA graph when its sizes come a second time, and from then on replays that.

A graph keeps the addresses that it was recorded with. So it has arrays of its own for arguments and
results, and the session's memory, which nothing else uses and which never shrinks, for the rest.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from tilegrad.backends.cuda.session import Array, GpuSession
from tilegrad.frontends.interface import Gpu

_MOST_BYTES, _MOST_GRAPHS, _MOST_SEEN = 256 << 20, 128, 4096
"""With more bytes of arguments and results, kernels are long enough to hide their launches."""
_ARITHMETIC = {"Shape", "Concat", "Reshape", "Identity", "Add", "Sub", "Mul", "Div", "Cast"}
_ARITHMETIC |= {"Equal", "Less"}
NEVER_WAITING = {"Scan", "ScatterElements", "CumSum", "TopK", *_ARITHMETIC}
"""Of the provider's operators, those that do not need the GPU's results on the host."""


class Replay(NamedTuple):
    launch: Callable[[int], None]
    inputs: list[Array]
    results: dict[str, Array]


class Replays:
    def __init__(self, session: GpuSession, gpu: Gpu, obstacle: str) -> None:
        self._session, self._gpu, self.obstacle = session, gpu, obstacle or _obstacle_in(session)
        self._seen, self._bytes = set[Hashable](), 0
        self.recorded: dict[Hashable, Replay] = {}

    def keep_only(self, is_kept: Callable[[Hashable], bool]) -> None:
        self.recorded = {key: x for key, x in self.recorded.items() if is_kept(key)}
        self._bytes = sum(
            _bytes_of([*x.inputs, *x.results.values()]) for x in self.recorded.values()
        )

    def record(
        self, key: Hashable, inputs: Mapping[str, Array], sizes: Mapping[str, int]
    ) -> Replay | None:
        """None if this run is to be launched kernel by kernel."""
        if self.obstacle or len(self.recorded) >= _MOST_GRAPHS:
            return None
        if key not in self._seen:
            self._seen = {key} if len(self._seen) > _MOST_SEEN else self._seen | {key}
            return None
        session, results = self._session, self._session.new_results(sizes)
        if (size := self._bytes + _bytes_of([*inputs.values(), *results.values()])) > _MOST_BYTES:
            return None
        session.bind(own := {name: self._gpu.empty(x.shape, x.dtype) for name, x in inputs.items()})
        was_collecting = gc.isenabled()
        gc.disable()  # freeing another session would wait for the stream, which ends a recording
        try:
            launch = session.device.driver.recorded(lambda: session.launch(results))
        finally:
            if was_collecting:
                gc.enable()
        if launch is None:
            self.obstacle = "it copies from the host's memory"
            return None
        self.recorded[key], self._bytes = Replay(launch, list(own.values()), results), size
        return self.recorded[key]


def _bytes_of(arrays: list[Array]) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays)


def _obstacle_in(session: GpuSession) -> str:
    waiting = {*session.launches.others} - NEVER_WAITING | {
        *session.on_the_cpu.values()
    } - _ARITHMETIC
    return f"the host takes part in {min(waiting)}" if waiting else ""
