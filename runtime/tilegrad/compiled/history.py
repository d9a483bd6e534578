"""What a function has been compiled and traced for."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Sequence

from tilegrad.compiled.guards import Change
from tilegrad.logs import logger
from tilegrad_compiler.capture.origins import current_origin

MOST_PROGRAMS = 16
_MOST_EXPLAINED, _MOST_CAUSES = 100, 3


class History:
    def __init__(self, name: str) -> None:
        self._name, self._programs = name, deque[str](maxlen=_MOST_EXPLAINED)
        self._compilations = self._retraces = 0
        self._latest_retrace = ""
        self.seconds = 0.0
        """Of the latest compilation."""

    def __str__(self) -> str:
        lines = list(self._programs) or ["Nothing has been compiled."]
        if self._retraces:
            lines.append(f"Traces that needed no new program: {self._retraces}. The latest cause:")
        return "\n".join(lines) + self._latest_retrace

    def note_trace(self, causes: Sequence[Change]) -> None:
        self._retraces, self._latest_retrace = self._retraces + 1, _listed(causes)

    def note_compilation(self, causes: Sequence[Change], seconds: float) -> None:
        self._compilations, self.seconds, why = self._compilations + 1, seconds, _listed(causes)
        logger.info("Compiled %s in %.2f s", self._name, seconds)
        self._programs.append(f"Program {self._compilations}, at {current_origin({})}{why}")
        if self._compilations == MOST_PROGRAMS + 1:
            warnings.warn(
                f"{self._name} has been compiled {self._compilations} times. "
                f"explain() says why. The latest cause:{why}",
                stacklevel=10,
            )


def _listed(causes: Sequence[Change]) -> str:
    return "".join(f"\n  {cause}" for cause in causes[:_MOST_CAUSES])
