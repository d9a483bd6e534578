"""The state behind eager random numbers. The compiler's operators turn it into elements."""

from __future__ import annotations

import secrets
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from tilegrad.eager._core import types
from tilegrad.eager._core.tensor import Tensor, over
from tilegrad_compiler.core.dtypes import NDArray


class Generator:
    """A seed, and a count of the draws since it was set."""

    def __init__(self, device: Any = "cpu") -> None:
        self.device = types.device(device)
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> Self:
        self._seed, self._draws = int(seed) % 2**63, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        return over(self._state().view(np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        self._seed, self._draws = new_state.numpy().view(np.int64).tolist()
        return self

    def _state(self) -> NDArray:
        return np.array([self._seed, self._draws], np.int64)

    def _advance(self) -> NDArray:
        self._draws += 1
        return self._state()


default_generator = Generator()
default_generator.seed()
drawing_from = ContextVar("generator", default=default_generator)
draws_are_fixed = ContextVar("draws_are_fixed", default=False)
"""Whether a trace takes its random state from that generator, once and for all its steps."""


def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(seed)


def seed() -> int:
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
