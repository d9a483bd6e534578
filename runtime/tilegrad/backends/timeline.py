"""Where a step's time goes, from onnxruntime's own record of each node."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

_SHOWN = 15


@dataclass(frozen=True)
class Profile:
    """The seconds of one call, largest first. `str()` gives tables."""

    layers: Mapping[str, float]
    """By module and phase, such as `head, backward`."""
    kernels: Mapping[str, float]
    serial_share: float = 1.0
    """Of the time in which no kernel of ours has several tasks, so more cores may not help."""

    def __str__(self) -> str:
        total, lines = sum(self.kernels.values()), []
        for title, rows in (("Layer", self.layers), ("Kernel", self.kernels)):
            shown = dict(list(rows.items())[:_SHOWN])
            shown |= {"the rest": total - sum(shown.values())} if len(rows) > _SHOWN else {}
            width = max(map(len, (title, *shown)))
            lines.append(f"{title:{width}}  {'ms':>9}  share")
            lines += [
                f"{k:{width}}  {s * 1e3:9.3f}  {s / (total or 1):5.0%}" for k, s in shown.items()
            ]
            lines.append("")
        return "\n".join(
            [*lines, f"All kernels: {total * 1e3:.3f} ms, {self.serial_share:.0%} of it serial"]
        )


def read_profile(
    path: Path,
    layer_of: Mapping[str, str],
    kernel_of: Mapping[str, str],
    runs: int,
    parallel: float,
) -> Profile:
    """Each node counts with its median, times how often a run executes it.

    All runs together spent `parallel` seconds on several tasks.
    """
    times = defaultdict(list)
    for event in json.loads(path.read_text()):
        node = event["name"].removesuffix("_kernel_time")
        if node in layer_of and kernel_of[node] not in ("Scan", "If"):
            times[node].append(event["dur"] / 1e6)
    layers: Counter[str] = Counter()
    kernels: Counter[str] = Counter()
    for node, seconds in times.items():
        each_run = median(seconds) * len(seconds) / runs
        layers.update({layer_of[node]: each_run})
        kernels.update({kernel_of[node]: each_run})
    serial = max(0.0, 1 - parallel / (sum(map(sum, times.values())) or 1))
    return Profile(dict(layers.most_common()), dict(kernels.most_common()), serial)
