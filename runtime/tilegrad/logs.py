"""tilegrad's logger."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Callable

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


def _set_destination(name: str) -> None:
    is_stream = name in ("stdout", "stderr")
    logger.addHandler(
        logging.StreamHandler(getattr(sys, name)) if is_stream else logging.FileHandler(name)
    )


def _follow(variable: str, setter: Callable[[str], None]) -> None:
    """A bad value must not make importing fail."""
    try:
        if text := os.environ.get(variable):
            setter(text)
    except (OSError, InvalidValueError) as error:
        warnings.warn(f"{variable} is ignored: {error}", stacklevel=2)


_follow("POPTORCH_LOG_DEST", _set_destination)
_follow("POPTORCH_LOG_LEVEL", lambda text: setLogLevel(int(text) if text.isdecimal() else text))
