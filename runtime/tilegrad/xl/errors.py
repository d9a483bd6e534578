"""Checks of the arguments that users pass."""

from __future__ import annotations

from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError


def check(condition: object, message: str) -> None:
    if not condition:
        raise InvalidValueError(message)


def check_type(given: object, kind: type, advice: str = "") -> None:
    if not isinstance(given, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        message = f"Expected {article} {kind.__name__}, but got {type(given).__name__}. {advice}"
        raise InvalidTypeError(message.rstrip())
