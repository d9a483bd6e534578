"""Binds a program's state inputs to the storage of the host's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilegrad._native import watch
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.training.program import (
    HostTensor,
    Hyperparameter,
    OptimizerState,
    OwnState,
    ReplicaCopies,
    Slot,
)


class Stores(NamedTuple):
    """Where the state lives that the model does not hold."""

    link: OptimizerLink | None
    random_state: NDArray
    own: dict[str, NDArray]

    def kept(self, name: str, initial: NDArray) -> NDArray:
        old = self.own.get(name)
        if old is None or (old.shape, old.dtype) != (initial.shape, initial.dtype):
            self.own[name] = initial.copy()
        return self.own[name]


class StateBinding:
    """Sharing storage makes syncing free. A tensor that is not contiguous goes through a copy."""

    def __init__(
        self,
        slots: Mapping[str, Slot],
        written: set[str],
        frontend: Frontend,
        stores: Stores,
    ) -> None:
        self._frontend, self._link = frontend, (link := stores.link)
        rules = link.rule_by_parameter() if link else {}
        self.arrays: dict[str, NDArray] = {}
        self._tensors: list[Tensor] = []
        self._written: list[Tensor] = []
        self._staged: list[tuple[NDArray, NDArray, bool]] = []
        self._unpublished: list[tuple[OptimizerState, Tensor]] = []
        for name, slot in slots.items():
            if isinstance(slot, HostTensor):
                self._share(name, slot.tensor, name in written)
            elif isinstance(slot, OptimizerState) and link:
                tensor, is_new = link.state_tensor(*slot, rules[id(slot.parameter)])
                self._share(name, tensor, True)
                self._unpublished += [(slot, tensor)] * is_new
            elif isinstance(slot, Hyperparameter) and link:
                self.arrays[name] = link.settings[slot.group][slot.position, ...]
            elif isinstance(slot, OwnState):
                self.arrays[name] = stores.kept(name, slot.initial)
            elif isinstance(slot, ReplicaCopies):
                self.arrays[name] = stores.kept(
                    name, np.stack([frontend.to_numpy(slot.tensor)] * slot.copies)
                )
            else:
                self.arrays[name] = stores.random_state
        self._storages = [tensor.detach() for tensor in self._tensors]
        self._counts = [
            (self.arrays[name], self.arrays[name].copy())
            for name, slot in slots.items()
            if isinstance(slot, OptimizerState) and slot.key == "step"
        ]
        self._layouts_hold = watch([], self._tensors)
        self._is_seen = self._layouts_hold()
        self._watch_optimizer()

    def holds(self) -> bool:
        """Whether every tensor still has the storage that was bound."""
        return (
            (self._layouts_hold() or self._holds_unseen())
            and (self._link is None or self._link.optimizer.state is self._optimizer_state)
            and self._moments_hold()
        )

    def before_run(self) -> None:
        for host, copy, _ in self._staged:
            copy[...] = host

    def after_interruption(self) -> None:
        """The updates before a failure or Ctrl-C stand, if there were any."""
        self.after_run(has_stepped=any(now != first for now, first in self._counts))

    def after_run(self, has_stepped: bool = True) -> None:
        for host, copy, is_written in self._staged:
            if is_written:
                host[...] = copy
        self._frontend.mark_written(self._written)
        if self._link:
            self._frontend.note_step(self._link.optimizer)
            if self._unpublished and has_stepped:  # as in PyTorch, state appears with a step
                for (parameter, key), tensor in self._unpublished:
                    self._link.optimizer.state[parameter][key] = tensor
                self._unpublished = []
                self._watch_optimizer()

    def _holds_unseen(self) -> bool:
        pairs = zip(self._tensors, self._storages, strict=True)
        return not self._is_seen and all(x.is_set_to(old) for x, old in pairs)

    def _share(self, name: str, tensor: Tensor, is_written: bool) -> None:
        self.arrays[name] = host = self._frontend.to_numpy(tensor)
        if not host.flags.c_contiguous:
            self.arrays[name] = np.ascontiguousarray(host)
            self._staged.append((host, self.arrays[name], is_written))
        self._tensors.append(tensor)
        self._written += [tensor] * is_written

    def _watch_optimizer(self) -> None:
        self._optimizer_state = self._link.optimizer.state if self._link else {}
        self._moments_hold = watch([self._optimizer_state, *self._optimizer_state.values()])
