"""Errors that are tilegrad's, and also of the built-in type that PopXL raises."""

from __future__ import annotations

from tilegrad_compiler.errors import Error


class InvalidValueError(Error, ValueError):
    pass


class InvalidTypeError(Error, TypeError):
    pass


class UnknownKeyError(Error, KeyError):
    pass


class MissingAttributeError(Error, AttributeError):
    pass


def check(condition: object, message: str) -> None:
    if not condition:
        raise InvalidValueError(message)
