"""All that lasts from one step to the next."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilegrad.frontends.interface import Frontend
from tilegrad.training.optimizers import OptimizerLink, link_to
from tilegrad_compiler.core.dtypes import NDArray

STEPS_OF_A_PROCESS = 2**40
"""Each process counts its steps in a range of its own, and so draws other numbers."""


@dataclass(eq=False)
class State:
    model: Any
    frontend: Frontend
    link: OptimizerLink | None = None
    seed: int | None = None
    process: int | None = None
    """Its number, if it is one of several."""
    replicas: int = 1
    own: dict[str, NDArray] = field(default_factory=dict)
    """What no object of the user's has a place for."""
    held_modes: dict[str, bool] | None = None
    """Whether each layer trains, by its path. They hold while the model is in train mode."""
    follows_host: bool = False
    """Whether each call draws its seed from the host's generator. `has_claimed` is then for one."""
    has_claimed: bool = False

    @contextmanager
    def in_held_modes(self) -> Iterator[None]:
        held = self.held_modes if self.model.training else None
        layers = [(k, x, x.training) for k, x in self.model.named_modules()] if held else []
        try:
            for path, layer, _ in layers:
                layer.training = bool(held and held.get(path))
            yield
        finally:
            for _, layer, was in layers:
                layer.training = was

    @cached_property
    def random_state(self) -> NDArray:
        """The seed, then the count of steps."""
        if (seed := self.seed) is None:
            seed = int.from_bytes(hashlib.sha256(self.frontend.entropy()).digest()[:8]) >> 1
        return np.array([seed % 2**63, (self.process or 0) * STEPS_OF_A_PROCESS], np.int64)

    def claim_seed(self) -> None:
        """Moves the host's generator on, as eager draws would, so that no other has this seed."""
        if not self.has_claimed:
            _, self.has_claimed = self.random_state, True
            if self.seed is None and self.follows_host:
                self.random_state[:] = self.frontend.library.randint(2**62, ()).item(), 0
            elif self.seed is None:
                self.frontend.library.rand(1)

    def claimed_random_state(self) -> NDArray:
        """For a trace that reads a draw."""
        with self.frontend.outside_trace():
            self.claim_seed()
        return self.random_state

    def kept(self, name: str, initial: NDArray) -> NDArray:
        old = self.own.get(name)
        if old is None or (old.shape, old.dtype) != (initial.shape, initial.dtype):
            self.own[name] = initial.copy()
        return self.own[name]

    def follow(self, optimizer: Any) -> None:
        link = link_to(optimizer, self.frontend)
        if self.link:
            link.take_over(self.link)
        self.link = link

    def tell_names(self) -> None:
        if self.link:
            self.link.tell_names({id(p): name for name, p in self.model.named_parameters()})
