"""The errors that tilegrad raises."""

from __future__ import annotations

from collections.abc import Mapping


class Error(RuntimeError):
    """The base of tilegrad's errors. `location` is the user's line, where one is known."""

    def __init__(self, message: str, location: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.type = type(self).__name__

    def __str__(self) -> str:
        return f"{self.message}\n  at {self.location}" if self.location else self.message


class UsageError(Error, AssertionError):
    """A call that breaks the interface. PopTorch asserts these, and scripts catch that."""


class InvalidValueError(Error, ValueError):
    """An argument of the right type, whose value is not allowed."""


class InvalidTypeError(Error, TypeError):
    """An argument of the wrong type."""


class UnknownKeyError(Error, KeyError):
    """A name that a container lacks, or cannot take."""


class MissingAttributeError(Error, AttributeError):
    """A member that an object does not have, or not yet."""


class MissingMethodError(Error, NotImplementedError):
    """A method that a subclass must define, and has not."""


class FrozenError(Error, AttributeError):
    """An edit of options that are already in use."""


class OutOfRangeError(Error, IndexError):
    """An index or dimension that does not exist."""


class NoLossError(Error):
    """A model that is to be trained computes no loss."""


class UnsupportedError(Error):
    """An operator, or a use of one, that tilegrad cannot compile."""


_COUNTERPARTS: dict[type, type[Error]] = {
    RuntimeError: Error,
    AssertionError: UsageError,
    ValueError: InvalidValueError,
    IndexError: OutOfRangeError,
    TypeError: InvalidTypeError,
}


def as_our_error(error: Exception) -> Exception:
    """Whatever caught the built-in error catches this one too. Other types stay as they are."""
    kind = _COUNTERPARTS.get(type(error))
    return kind(str(error)).with_traceback(error.__traceback__) if kind else error


def unsupported_operators(places: Mapping[str, str]) -> UnsupportedError:
    """One error for all that a model needs and we lack, each with the place of its first use."""
    rows = "".join(f"\n  {what}\n    at {where}" for what, where in places.items())
    return UnsupportedError(
        f"Unsupported ops found in compiled model:{rows}\n"
        "Rewrite those lines with other operators, or add what is missing with "
        "tilegrad.register_operator or tilegrad.register_host_operator."
    )
