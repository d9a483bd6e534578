"""What runs a program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilegrad.backends.image import Image
from tilegrad.backends.timeline import Profile
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import DType, NDArray
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.errors import Error
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import Program
from tilegrad_sim.report.report import Report

FAILED = "The update failed and changed nothing"


class UpdateError(Error):
    """A fault that a back end has found, and explained, in the middle of a run."""


def unobserved(stage: str, graph: object) -> None:
    """The observer of an ordinary compilation. The tests put a verifier in its place."""


class Executable(Protocol):
    image: Image

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        """Each later run reads these contiguous arrays, and writes state to them."""

    def run(self, arguments: list[Any], to_numpy: Callable[[Any], NDArray]) -> dict[str, NDArray]:
        """One call, whose results are new arrays. An update that fails changes nothing."""

    def finish(self) -> None:
        """Raises the error of the latest run, if that has returned before it could tell."""

    def profile(self) -> Profile:
        """Times the latest run again, on copies of the state."""


class Backend(ABC):
    settings: Sequence[object]
    """All that decides, beside the program, what `lower` gives."""
    argument_types: Mapping[DType, DType] = {}
    """For each type that it lacks, the one that it takes an argument in."""
    result_types: Mapping[DType, DType] = {}
    takes_symbols = True
    """Whether one program can serve several sizes, and check the values that Python has read."""

    @abstractmethod
    def has_kernel(self, step: Step) -> bool: ...

    @abstractmethod
    def lower(self, program: Program, observe: Observer) -> Image:
        """Uses up the program's graph."""

    @abstractmethod
    def open(self, image: Image) -> Executable: ...

    def for_gpu(self, gpu: Gpu) -> Backend:
        """The one that takes its place for tensors that are there."""
        raise Error("The tensors are on a GPU, and the options ask for another device. Use .cpu().")

    def load(self, program: Program) -> Executable:
        self.check(program)
        return self.open(self.lower(program, unobserved))

    def check(self, program: Program) -> Report | None:
        """Raises an error if the program does not fit. Gives an estimate, if it makes any."""
        return None
