"""Binds a program's state inputs to the storage of the host's tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from tilegrad.frontends.interface import Tensor
from tilegrad.jit.guards import Fact, Facts, Guard, Same, Test
from tilegrad.native import _native
from tilegrad.training.state import State
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.training.program import (
    HostTensor,
    Hyperparameter,
    OptimizerState,
    OwnState,
    ReplicaCopies,
    Slot,
)


class Binding:
    """Sharing storage makes syncing free. A tensor that is not contiguous goes through a copy."""

    def __init__(self, slots: Mapping[str, Slot], written: Collection[str], state: State) -> None:
        self._state, self._frontend, self._link = state, state.frontend, (link := state.link)
        self.arrays: dict[str, NDArray] = {}
        self._tensors: list[Tensor] = []
        self._written: list[Tensor] = []
        self._staged: list[tuple[NDArray, NDArray, bool]] = []
        self._settings: dict[str, NDArray] = {}
        trained = {id(x.parameter) for x in slots.values() if isinstance(x, OptimizerState)}
        self._moments = {
            id(weight): (weight, rule, link.moments.of(weight, rule))
            for weight, rule in (link.weights() if link else ())
            if link and id(weight) in trained
        }
        for name, slot in slots.items():
            match slot:
                case HostTensor(tensor):
                    self._share(name, tensor, name in written)
                case OptimizerState(weight, key):
                    self._share(name, self._moments[id(weight)][2][key], True)
                case Hyperparameter(key):
                    self.arrays[name] = self._settings[key] = np.zeros(())
                case OwnState(initial):
                    self.arrays[name] = state.kept(name, initial)
                case ReplicaCopies(tensor, copies):
                    first = np.stack([state.frontend.to_numpy(tensor)] * copies)
                    self.arrays[name] = state.kept(name, first)
                case _:
                    self.arrays[name] = state.random_state
        counts = (state.frontend.to_numpy(x["step"]) for _, _, x in self._moments.values())
        self._counts = [(count, count.copy()) for count in counts]
        self._storages = [tensor.detach() for tensor in self._tensors]  # keeps their addresses
        self._is_stored = False
        self._settings_hold: Test = lambda: link is None
        self.guard = Guard(self._places, self._watch)
        """Holds while all state is in the storage that was bound."""

    def before_run(self) -> None:
        if not self._settings_hold() and self._link:
            numbers, self._settings_hold = self._link.settings(), self._link.watch()
            for key, array in self._settings.items():
                array[...] = numbers[key]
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
            if has_stepped and not self._is_stored:  # as in PyTorch, state appears with a step
                for weight, rule, moments in self._moments.values():
                    self._link.moments.store(weight, rule, moments)
                self.guard, self._is_stored = Guard(self._places, self._watch), True

    def _share(self, name: str, tensor: Tensor, is_written: bool) -> None:
        self.arrays[name] = host = self._frontend.to_numpy(tensor)
        if not host.flags.c_contiguous:
            self.arrays[name] = np.ascontiguousarray(host)
            self._staged.append((host, self.arrays[name], is_written))
        self._tensors.append(tensor)
        self._written += [tensor] * is_written

    def _holders(self) -> list[dict[object, object]]:
        stored = self._link.optimizer.state if self._link else {}
        return [vars(self._state), self._state.own, stored, *stored.values()]  # type: ignore[list-item]

    def _places(self) -> Facts:
        held = [x for holder in self._holders() for x in holder.values()]
        return {
            Fact("Storage", "a tensor"): [(x.data_ptr(), x.stride()) for x in self._tensors],
            Fact("Identity", "the state"): list(map(Same, held)),
        }

    def _watch(self) -> Test:
        optimizer = [vars(self._link.optimizer)] if self._link else []
        return _native.watch([*optimizer, *self._holders()], self._tensors)
