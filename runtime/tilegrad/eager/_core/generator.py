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
        """Starts the sequence of this seed from its beginning."""
        self._seed, self._draws = int(seed) % 2**63, 0
        return self

    def seed(self) -> int:
        """Starts from a seed that the operating system picks, and returns that."""
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        """The seed that was last set."""
        return self._seed

    def get_state(self) -> Tensor:
        """The seed and the count of draws, as 16 bytes."""
        return over(self._state().view(np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        """Goes back to what `get_state` gave."""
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
    """Seeds the default generator, and returns it."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Gives the default generator a seed that the operating system picks, and returns that."""
    return default_generator.seed()


def initial_seed() -> int:
    """The default generator's seed."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The default generator's state, for `set_rng_state`."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Takes the default generator back to what `get_rng_state` gave."""
    default_generator.set_state(new_state)
