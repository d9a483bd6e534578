"""A report as Chrome trace events."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tilegrad_sim.report.findings import Findings

_TIMELINE, _TASKS = 0, 1
_SHOWN_REPEATS = 16
_ORDER = ("sync", "exchange", "compute", "links", "host")


def trace_of(report: Findings) -> dict[str, Any]:
    """One process shows the pipeline, and another each IPU's tasks with their phases."""
    microseconds = 1e6 * report.seconds / max(report.cycles, 1)
    events: list[dict[str, Any]] = []

    def add(process: int, ipu: int, name: str, start: float, cycles: float, **details: Any) -> None:
        times = {"ts": start * microseconds, "dur": cycles * microseconds}
        events.append(
            {"ph": "X", "pid": process, "tid": ipu, "name": name, **times, "args": details}
        )

    for pid, title in ((_TIMELINE, "Timeline (estimate)"), (_TASKS, "One micro-batch and update")):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": title}})
        for memory in report.memory:
            label = {"name": f"IPU {memory.ipu}"}
            events.append(
                {"ph": "M", "pid": pid, "tid": memory.ipu, "name": "thread_name", "args": label}
            )

    shown_until: dict[int, float] = {}
    for span in report.timeline:
        for beat in range(min(span.repeats, _SHOWN_REPEATS)):
            add(
                _TIMELINE,
                span.ipu,
                span.name,
                start := span.start + beat * span.period,
                span.cycles,
            )
            if span.repeats > _SHOWN_REPEATS:
                shown_until[span.ipu] = start + span.cycles
    steady = next((span for span in report.timeline if span.repeats > _SHOWN_REPEATS), None)
    for ipu, start in shown_until.items():
        assert steady
        cycles = steady.start + steady.repeats * steady.period - start
        add(_TIMELINE, ipu, f"{steady.repeats - _SHOWN_REPEATS} more beats", start, cycles)

    clocks: dict[int, int] = defaultdict(int)
    for task in report.operations:
        details = {"layer": task.layer, "source": task.source, "phase": task.phase}
        add(_TASKS, task.ipu, task.name, clocks[task.ipu], sum(task.cycles.values()), **details)
        for kind in filter(task.cycles.get, _ORDER):
            add(_TASKS, task.ipu, kind, clocks[task.ipu], task.cycles[kind])
            clocks[task.ipu] += task.cycles[kind]
    return {"traceEvents": events, "displayTimeUnit": "ns"}
