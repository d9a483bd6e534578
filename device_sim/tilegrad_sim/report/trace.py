"""A report as Chrome trace events."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tilegrad_sim.report.report import Report

_TIMELINE, _TASKS = 0, 1
_SHOWN_REPEATS = 16
_ORDER = ("sync", "exchange", "compute", "links", "host")


def trace_of(report: Report) -> dict[str, Any]:
    """One process shows the pipeline, and another each IPU's tasks with their phases."""
    microseconds = 1e6 * report.seconds / max(report.cycles, 1)
    events: list[dict[str, Any]] = []

    def add(process: int, ipu: int, name: str, start: int, cycles: int, **details: Any) -> None:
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

    folded = set()
    for span in report.timeline:
        for beat in range(min(span.repeats, _SHOWN_REPEATS)):
            add(_TIMELINE, span.ipu, span.name, span.start + beat * span.period, span.cycles)
    for span in report.timeline:  # the first span of a long run gives its start
        if (rest := span.repeats - _SHOWN_REPEATS) > 0 and span.ipu not in folded:
            folded.add(span.ipu)
            first = min(s.start for s in report.timeline if s.repeats == span.repeats)
            start = first + _SHOWN_REPEATS * span.period
            add(_TIMELINE, span.ipu, f"{rest} more beats", start, rest * span.period)

    clocks: dict[int, int] = defaultdict(int)
    for task in report.operations:
        details = {"layer": task.layer, "source": task.source, "phase": task.phase}
        add(_TASKS, task.ipu, task.name, clocks[task.ipu], sum(task.cycles.values()), **details)
        for kind in filter(task.cycles.get, _ORDER):
            add(_TASKS, task.ipu, kind, clocks[task.ipu], task.cycles[kind])
            clocks[task.ipu] += task.cycles[kind]
    return {"traceEvents": events, "displayTimeUnit": "ns"}
