"""A step does not wait for its end, so the next call raises its error."""

from __future__ import annotations

from collections.abc import Callable

from tilegrad.backends.image import Image
from tilegrad.backends.interface import FAILED, UpdateError
from tilegrad.frontends.interface import Flag

FAULT = "<fault>"


class Queue:
    """The one update, of any of a function's programs, that has yet to say whether it failed."""

    def __init__(self) -> None:
        self._updates = 0
        self._waiting: tuple[Flag, Image, Callable[[], None]] | None = None

    def add(self, fault: Flag | None, image: Image, undo: Callable[[], None]) -> None:
        """`undo` takes back what the host has done for it."""
        self._updates += 1
        if fault:
            fault.expect()
            self._waiting = fault, image, undo

    def finish(self, is_late: bool = False) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting and (number := waiting[0].read()):
            _, image, undo = waiting
            undo()
            location, cause = image.failures[f"{FAULT} {number}"]
            late = f"Update {self._updates}, of the last call, failed and changed nothing"
            message = f"{late}: {cause.rstrip('.')}. This call has not run."
            raise UpdateError(message if is_late else f"{FAILED}: {cause}", location)
