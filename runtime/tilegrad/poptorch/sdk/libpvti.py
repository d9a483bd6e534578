"""Tracepoints and graphs for a tool of the SDK. Here they record nothing."""

from __future__ import annotations

from contextlib import nullcontext


def createTraceChannel(name: str) -> str:
    return name


class Tracepoint(nullcontext[None]):
    def __init__(self, channel: object, label: str) -> None:
        super().__init__()

    @staticmethod
    def event(channel: object, label: str) -> None: ...

    begin = end = event


class Series:
    def add(self, value: object) -> None: ...


class Graph:
    def __init__(self, name: str, unit: str = "") -> None: ...

    def addSeries(self, name: str) -> Series:
        return Series()


class HeatmapDouble(Series):
    def __init__(self, name: str, edges: object, unit: str = "") -> None: ...
