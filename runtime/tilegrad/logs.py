"""tilegrad's logger."""

from __future__ import annotations

import logging
import os
import sys

from tilegrad_compiler.errors import InvalidValueError

logger = logging.getLogger("tilegrad")

_LEVELS = {
    "TRACE": (0, logging.DEBUG),
    "DEBUG": (1, logging.DEBUG),
    "INFO": (2, logging.INFO),
    "WARN": (3, logging.WARNING),
    "ERR": (4, logging.ERROR),
    "OFF": (6, logging.CRITICAL + 1),
}


def setLogLevel(level: str | int) -> None:
    """One of TRACE, DEBUG, INFO, WARN, ERR and OFF, or their numbers 0 to 4 and 6."""
    found = [ours for name, (number, ours) in _LEVELS.items() if level in (name, number)]
    if not found:
        raise InvalidValueError(f"Unknown log level {level!r}. Use one of {', '.join(_LEVELS)}.")
    logger.setLevel(found[0])
    if found[0] < logging.WARNING and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


if _destination := os.environ.get("POPTORCH_LOG_DEST"):
    if _destination in ("stdout", "stderr"):
        logger.addHandler(logging.StreamHandler(getattr(sys, _destination)))
    else:
        logger.addHandler(logging.FileHandler(_destination, delay=True))
if _level := os.environ.get("POPTORCH_LOG_LEVEL"):
    setLogLevel(int(_level) if _level.isdigit() else _level)
