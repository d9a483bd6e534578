"""Errors that are tilegrad's, and also of the built-in type that PyTorch or PopXL raises."""

from __future__ import annotations

from tilegrad_compiler.errors import Error


class InvalidTypeError(Error, TypeError):
    """An argument of the wrong type."""


class UnknownKeyError(Error, KeyError):
    """A name that a container lacks, or cannot take."""


class MissingAttributeError(Error, AttributeError):
    """A member that an object does not have, or not yet."""


class MissingMethodError(Error, NotImplementedError):
    """A method that a subclass must define, and has not."""
