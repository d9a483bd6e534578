"""The executor's methods that tell how long its latest call took."""

from __future__ import annotations

from itertools import pairwise

Latency = tuple[float, float, float]
"""The least, the most and the mean over a call's iterations, in seconds."""


class Timed:
    """A call is timed as a whole, and its iterations are taken to be equally long."""

    _latest: tuple[float, float, int, int, int] | None = None
    """Its start and end, and how many micro-batches, tensors and results it had."""

    def getLatency(self) -> Latency:
        """From a micro-batch's input to its results."""
        start, end, count, _, _ = self._latest or (0.0, 0.0, 1, 0, 0)
        return ((end - start) / count,) * 3

    def getComputeLatency(self) -> Latency:
        """The same as `getLatency`, for nothing is transferred."""
        return self.getLatency()

    def getHostIpuLatency(self) -> Latency:
        """Zeros: a step reads the host's own memory."""
        return 0.0, 0.0, 0.0

    def getIpuHostLatency(self) -> Latency:
        """Zeros: a step writes to the host's own memory."""
        return 0.0, 0.0, 0.0

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """When each tensor of each micro-batch went in or came out, as [tensor][micro-batch]."""
        start, end, count, inputs, outputs = self._latest or (0.0, 0.0, 0, 1, 1)
        spans = list(pairwise(start + (end - start) * i / max(count, 1) for i in range(count + 1)))
        return {
            name + suffix: [[span[side] for span in spans] for _ in range(tensors)]
            for side, (name, tensors) in enumerate((("input", inputs), ("output", outputs)))
            for suffix in ("", "_complete")
        }
