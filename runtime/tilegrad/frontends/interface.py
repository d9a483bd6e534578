"""What an executor needs from the library that a model is written in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from inspect import BoundArguments
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.core.dtypes import DType, NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.optimizers import Settings, UpdateRule

if TYPE_CHECKING:
    from tilegrad_compiler.capture.recorder import Probe, Recorder

Tensor = Any


class Gpu(Protocol):
    """Its arrays behave as numpy's do, and have an `address` and a `layout`."""

    memory: str
    number: int

    def providers(self) -> list[tuple[str, dict[str, Any]]]: ...

    def in_turn(self) -> AbstractContextManager[None]:
        """What onnxruntime launches meanwhile keeps its order with the library's own work."""

    def empty(self, shape: Sequence[int], dtype: DType) -> Any: ...

    def copy_of(self, address: int, shape: Sequence[int], dtype: DType) -> Any: ...

    def copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None: ...

    def stack(self, arrays: Sequence[Any]) -> Any: ...


def needless_backward() -> Error:
    return Error(
        "backward() cannot be called explicitly on the results of a compiled model: calling a "
        "trainingModel already runs the backward pass and the update. Remove this call. "
        "Clipping gradients after the call would do nothing either: use max_grad_norm of "
        "tilegrad.optim."
    )


class Frontend(ABC):
    library: ModuleType
    """Has `Tensor`, `nn`, `optim`, `no_grad` and `manual_seed`, as PyTorch does."""
    marks_of_a_step: Sequence[str] = ()
    """The attributes by which an optimizer tells its schedulers that it has stepped."""

    @abstractmethod
    def recorder(self) -> Recorder: ...

    def prepare(self, model: Any, call: BoundArguments) -> None:  # noqa: B027
        """Does to a model what must last beyond its recording."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> NDArray:
        """Shares the tensor's storage. For one on a GPU, it only behaves as an array."""

    @abstractmethod
    def from_numpy(self, array: NDArray) -> Tensor: ...

    @abstractmethod
    def loss_from_numpy(self, array: NDArray) -> Tensor:
        """A tensor whose `backward` explains that it is not needed."""

    def gpu(self, device: Any) -> Gpu:
        """For the device of a trace."""
        raise NotImplementedError

    def gpu_probe(self) -> Probe:
        """For the settings that a program on a GPU is opened with."""
        raise NotImplementedError

    @abstractmethod
    def entropy(self) -> bytes:
        """The state of the library's generator, which is not advanced."""

    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def modes(self) -> object:
        """The global settings that a trace depends on."""

    @abstractmethod
    def mark_written(self, tensors: list[Tensor]) -> None: ...

    def host_copy(self, tensor: Tensor) -> Tensor:
        """A copy. While tracing, it is a tensor of the host that each step then fills."""
        if not (recorder := active_recorder.get()):
            return tensor.detach().clone()
        like = recorder.type_of(tensor)
        with self.outside_trace():
            copy = self.from_numpy(np.zeros(fixed_shape(like.shape), like.dtype))
        recorder.state_of(copy).alias.write(recorder.read(tensor), with_gradient=False)
        return copy

    @abstractmethod
    def outside_trace(self) -> AbstractContextManager[Any]:
        """While this lasts, tensors are real."""

    def check_module(self, module: Any) -> None:  # noqa: B027
        """Refuses one that does more than a trace can see."""

    @abstractmethod
    def without_chance(self, model: Any, draws: list[Tensor]) -> AbstractContextManager[Any]:
        """Makes a trace as random as the eager run before it, with which it shares `draws`."""

    def call_on_host(
        self, recorder: Recorder, name: str, layer: Any, args: Any, kwargs: Any
    ) -> Any:
        """Records a call of a module or function that the host makes eagerly, in each step."""
        raise Error("tilegrad.CPU takes PyTorch models only.")

    @abstractmethod
    def update_rule(self, optimizer: Any, algorithm: str, group: Settings) -> UpdateRule:
        """What one of the library's own optimizers does to a group."""

    def step_hooks(self, optimizer: Any) -> list[dict[Any, Any]]:
        """Two tables of those before the update, and two of those after it."""
        return []
