"""A step does not wait for its end, so the next call raises its error."""

from __future__ import annotations

from tilegrad.backends.image import Image
from tilegrad.backends.interface import FAILED, UpdateError
from tilegrad.frontends.interface import Flag
from tilegrad_compiler.core.dtypes import NDArray

FAULT = "<fault>"


class Queue:
    """The one update, of any of a function's programs, that has yet to say whether it failed."""

    def __init__(self) -> None:
        self.updates = 0
        self._waiting: tuple[Flag, Image, NDArray | None] | None = None

    def add(self, fault: Flag | None, image: Image, random_state: NDArray | None) -> None:
        self.updates += 1
        if fault:
            fault.expect()
            self._waiting = fault, image, random_state
        if random_state is not None:
            random_state[1] += 1

    def finish(self, is_late: bool = False) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting and (number := waiting[0].read()):
            _, image, random_state = waiting
            if random_state is not None:
                random_state[1] -= 1
            location, cause = image.failures[f"{FAULT} {number}"]
            late = f"Update {self.updates}, of the last call, failed and changed nothing"
            ending = " This call has not run." * is_late
            raise UpdateError(
                f"{late if is_late else FAILED}: {cause.rstrip('.')}.{ending}", location
            )
