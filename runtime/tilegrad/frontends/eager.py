"""`tilegrad.eager` as a front end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilegrad import eager
from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.context import Switch, tracing
from tilegrad.eager._core.generator import drawing_from, draws_are_fixed
from tilegrad.eager._core.tensor import Tensor, over
from tilegrad.eager.optim._algorithms import rule_of
from tilegrad.frontends.interface import Frontend, needless_backward
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.training.optimizers import Settings, UpdateRule


class Loss(Tensor):
    """A plain tensor in every way but `backward`."""

    def backward(self, *_: Any, **__: Any) -> None:
        raise needless_backward()


class Eager(Frontend):
    library = eager

    def recorder(self) -> Any:
        from tilegrad.eager._core.recording import EagerRecorder  # brings in onnx

        return EagerRecorder()

    def to_numpy(self, tensor: Tensor) -> NDArray:
        return mode().elements(tensor)

    def from_numpy(self, array: NDArray) -> Tensor:
        return over(array)

    def loss_from_numpy(self, array: NDArray) -> Tensor:
        return over(array, Loss)

    def entropy(self) -> bytes:
        return eager.get_rng_state().numpy().tobytes()

    def threads(self) -> int:
        return eager.get_num_threads()

    def modes(self) -> object:
        return eager.get_default_dtype(), eager.is_grad_enabled()

    def outside_trace(self) -> Switch:
        return Switch(tracing, None)

    @contextmanager
    def without_chance(self, model: Any, draws: list[Any]) -> Iterator[None]:
        """Eager code and a trace hash the same counters, so even their dropout agrees."""
        with Switch(drawing_from, eager.Generator()), Switch(draws_are_fixed, True):
            yield

    def update_rule(self, optimizer: Any, algorithm: str, group: Settings) -> UpdateRule:
        return rule_of(algorithm, group)

    def mark_written(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            tensor._writes.count += 1
