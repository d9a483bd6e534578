"""A report in words."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import islice

from tilegrad_sim.report.findings import Findings

_LISTED = 5


def in_bytes(size: float) -> str:
    """With a decimal unit."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def in_seconds(seconds: float) -> str:
    """With a unit, to three digits."""
    unit, scale = next((u for u in (("s", 1), ("ms", 1e-3)) if seconds >= u[1]), ("us", 1e-6))
    return f"{seconds / scale:.3g} {unit}" if seconds < 1000 else f"{seconds:,.0f} s"


def verdict(report: Findings) -> str:
    """Whether it fits, and on what."""
    chips = f"{report.ipus} {report.target} IPU{'s' * (report.ipus > 1)}"
    if report.verdict == "undecided":
        return f"Undecided, but {'likely' if report.fits else 'unlikely'} to fit on {chips}"
    return f"Fits on {chips}" if report.fits else f"Does not fit on {chips}"


def reason(report: Findings) -> str:
    """For the verdict: the fullest tile, unless streaming memory overflows."""
    memory = max(report.memory, key=lambda ipu: ipu.streaming_bytes)
    if memory.streaming_bytes > report.streaming_capacity:
        return (
            f"IPU {memory.ipu} needs {in_bytes(memory.streaming_bytes)} of its "
            f"{in_bytes(report.streaming_capacity)} of streaming memory"
        )
    memory, capacity = report.fullest, report.tile_bytes
    if report.fits and (excess := max(ipu.excess_code_bytes for ipu in report.memory)):
        return f"its code may exceed the part of a tile that can hold code, by {in_bytes(excess)}"
    need = memory.peak_tile_bytes
    least, most = need - memory.margin_below, need + memory.margin_above
    return (
        f"tile {memory.tile} of IPU {memory.ipu} needs {need:,} of its {capacity:,} bytes "
        f"({need / capacity:.0%}, or from {least / capacity:.0%} to {most / capacity:.0%})"
    )


def describe(report: Findings) -> str:
    """The summary that a report prints as."""
    speed = (
        f"Estimate for a call of {report.samples:,} samples: {report.cycles:,} cycles, "
        f"{in_seconds(report.seconds)}, {report.samples_per_second:,.0f} samples/s"
    )
    lines = [
        f"{verdict(report)}: {reason(report)}",
        speed,
        f"  by kind:  {_shares(report.cycles_by_kind)}",
        f"  by phase: {_shares(report.cycles_by_phase)}",
        f"  by layer: {_shares(report.cycles_by_layer)}",
    ]
    return "\n".join((*lines, *_memory(report), *_advice(report)))


def explain_overflow(report: Findings) -> str:
    """The message of `OutOfMemoryError`."""
    return "\n".join((f"Out of memory: {reason(report)}.", *_memory(report), *_advice(report)))


def _shares(cycles: Mapping[str, int]) -> str:
    largest = sorted(filter(cycles.__getitem__, cycles), key=lambda name: -cycles[name])
    return ", ".join(f"{k} {cycles[k] / sum(cycles.values()):.0%}" for k in largest[:_LISTED])


def _memory(report: Findings) -> Iterable[str]:
    memory = report.fullest
    if len(report.memory) > 1:
        used = (f"{ipu.peak_tile_bytes / report.tile_bytes:.0%}" for ipu in report.memory)
        yield f"Fullest tile of each IPU: {', '.join(used)}"
    yield f"Memory peaks at step {memory.step} ({memory.step_name}). That tile then holds"
    for role, size in sorted(memory.bytes_by_role.items(), key=lambda item: -item[1]):
        yield f"  {in_bytes(size):>9}  {role}"
    if report.verdict != "fits":
        yield "Its largest tensors are"
        for x in islice(memory.largest, _LISTED):
            yield (
                f"  {in_bytes(x.tile_bytes):>9}  {x.name} {x.type}".rstrip()
                + f" ({x.role}) in {x.layer}"
            )
            if x.source:
                yield f"{'':13}at {x.source}"


def _advice(report: Findings) -> Iterable[str]:
    if report.advice:
        yield "What would help"
        yield from (f"  - {line}" for line in report.advice)
