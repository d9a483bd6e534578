"""How a report differs from a baseline."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilegrad_compiler.errors import InvalidValueError
from tilegrad_sim.report import text
from tilegrad_sim.report.findings import Findings

TOLERANCE = 0.02
_SHOWN_LAYERS = 10


class Change(NamedTuple):
    """One figure, before and after."""

    name: str
    before: float
    after: float
    written: Callable[[float], str]
    is_failure: bool = False

    @property
    def growth(self) -> float:
        """As a share of what it was."""
        return self.after / self.before - 1 if self.before else math.inf if self.after else 0

    @property
    def cells(self) -> tuple[str, str, str]:
        """Before, after and the difference, in words."""
        share = f"{self.growth:+.1%}" if self.growth else "same"
        share = "new" if self.growth == math.inf else share
        return self.written(self.before), self.written(self.after), share


@dataclass(frozen=True, repr=False)
class Changes:
    """Time is compared for one sample, so that the two may differ in their batches."""

    baseline: Findings
    report: Findings
    tolerance: float

    def __post_init__(self) -> None:
        if not self.tolerance >= 0:
            raise InvalidValueError(f"The tolerance is a share, as 0.02, not {self.tolerance}.")

    @property
    def passed(self) -> bool:
        """Whether neither a sample's time nor the fullest tile grew by more than the tolerance."""
        return not any(change.is_failure for change in self.totals)

    @property
    def totals(self) -> list[Change]:
        """The figures that are judged."""
        both = self.baseline, self.report
        times, sizes = [x.seconds / _samples(x) for x in both], [x.peak_tile_bytes for x in both]
        found = (
            Change("Time for a sample", times[0], times[1], text.in_seconds),
            Change("Fullest tile", sizes[0], sizes[1], text.in_bytes),
        )
        return [x._replace(is_failure=x.growth > self.tolerance) for x in found]

    @property
    def cycles_by_layer(self) -> list[Change]:
        """For one sample, in the layers that changed most."""
        before, after = (
            {layer: cycles / _samples(x) for layer, cycles in x.cycles_by_layer.items()}
            for x in (self.baseline, self.report)
        )
        return _largest(before, after, lambda cycles: f"{cycles:,.{int(cycles < 100)}f}")

    @property
    def bytes_by_layer(self) -> list[Change]:
        """On the fullest tile at its peak. By role, if the baseline's release kept no layers."""
        before, after = self.baseline.fullest, self.report.fullest
        if not before.bytes_by_layer:
            return _largest(before.bytes_by_role, after.bytes_by_role, text.in_bytes)
        return _largest(before.bytes_by_layer, after.bytes_by_layer, text.in_bytes)

    @property
    def outcome(self) -> str:
        """In a few words."""
        limit = f"the tolerance of {100 * self.tolerance:g}%"
        return f"Within {limit}" if self.passed else f"Grew beyond {limit}"

    @property
    def caveat(self) -> str:
        """Another cause of differences than the program."""
        if self.baseline.release == self.report.release:
            return ""
        return "The baseline is from another release of tilegrad, whose estimates may differ."


def _samples(report: Findings) -> int:
    return max(report.samples, 1)


def _largest(
    before: Mapping[str, float], after: Mapping[str, float], written: Callable[[float], str]
) -> list[Change]:
    """What grew most comes first."""
    changes = (Change(k, before.get(k, 0), after.get(k, 0), written) for k in {**after, **before})
    shown = [x for x in changes if abs(x.growth) >= 0.0005]  # which would print as 0.0%
    shown.sort(key=lambda x: -abs(x.after - x.before))
    return sorted(shown[:_SHOWN_LAYERS], key=lambda x: x.before - x.after)
