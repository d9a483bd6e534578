"""Binds a program's state inputs to the storage of the host's tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilegrad.compiled.guards import Fact, Facts, Guard, Same, Test
from tilegrad.frontends.interface import Tensor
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


class _Staged(NamedTuple):
    tensor: Tensor
    copy: NDArray
    is_written: bool
    is_carried: bool


class Binding:
    """Sharing storage makes syncing free. Some tensors go through a copy instead.

    Those are the ones that are not contiguous, that another has taken the place of (`now` gives
    it), or that are `carried`: the call replaces them, and so must leave them as they are.
    """

    def __init__(
        self,
        slots: Mapping[str, Slot],
        hosts: Mapping[str, Tensor],
        state: State,
        written: Collection[str] = (),
        carried: Collection[str] = (),
        replaced: Mapping[int, Tensor] = {},
    ) -> None:
        self._state, self._frontend, self._link = state, state.frontend, (link := state.link)
        self._replaced = replaced
        self.arrays: dict[str, NDArray] = {}
        self._shared: list[Tensor] = []
        self._written: list[Tensor] = []
        self._staged: list[_Staged] = []
        self._settings: dict[str, NDArray] = {}
        trained = {id(hosts[x.weight]) for x in slots.values() if isinstance(x, OptimizerState)}
        self._moments = {
            id(weight): (weight, rule, link.moments.of(weight, rule))
            for weight, rule in (link.weights() if link else ())
            if link and id(weight) in trained
        }
        for name, slot in slots.items():
            match slot:
                case HostTensor(key):
                    self._share(name, hosts[key], key in written, key in carried)
                case OptimizerState(weight, key):
                    self._share(name, self._moments[id(hosts[weight])][2][key], True, False)
                case Hyperparameter(key):
                    self.arrays[name] = self._settings[key] = np.zeros(())
                case OwnState(initial):
                    self.arrays[name] = state.kept(name, initial)
                case ReplicaCopies(key, copies):
                    self.arrays[name] = state.kept(
                        name, np.stack([self._array(hosts[key])] * copies)
                    )
                case _:
                    self.arrays[name] = state.random_state
        counts = (state.frontend.to_numpy(x["step"]) for _, _, x in self._moments.values())
        self._counts = [(count, count.copy()) for count in counts]
        self._storages = [tensor.detach() for tensor in self._shared]  # keeps their addresses
        self._settings_hold: Test = lambda: link is None
        self._earlier: list[tuple[Tensor, dict[str, Any] | None]] | None = None
        """What the optimizer had before the moments were put in, which is done for a first run."""
        self._is_running, self._has_stepped = False, False
        self.is_behind = any(x.is_written for x in self._staged)
        """Whether the host's tensors lag during a run, until `flush`."""
        self.guard = _guard(state, self._shared)
        """Holds while all state is in the storage that was bound."""

    def before_run(self) -> None:
        if not self._settings_hold() and self._link:
            numbers, holds = self._link.settings(), self._link.watch()
            for key, array in self._settings.items():
                array[...] = numbers[key]
            self._settings_hold = holds
        for tensor, copy, _, _ in self._staged:
            copy[...] = self._array(tensor)
        self._is_running = True
        if not self._has_stepped and self._link:  # a signal's handler may save them in mid-run
            stored = self._link.optimizer.state
            self._earlier = [
                (w, dict(stored[w]) if w in stored else None) for w, _, _ in self._moments.values()
            ]
            for weight, rule, moments in self._moments.values():
                self._link.moments.store(weight, rule, moments)

    def flush(self, even_carried: bool = True) -> None:
        for tensor, copy, is_written, is_carried in self._staged if self._is_running else ():
            if is_written and (even_carried or not is_carried):
                self._array(tensor)[...] = copy

    def after_run(self) -> None:
        if self._staged:
            self.flush(even_carried=False)
        self._frontend.mark_written(self._written)
        if self._link:
            for mark in self._frontend.marks_of_a_step:
                setattr(self._link.optimizer, mark, True)
            if not self._has_stepped:
                self.guard, self._has_stepped = _guard(self._state, self._shared), True
        self._is_running = False

    def after_interruption(self) -> None:
        """The updates before a failure or Ctrl-C stand. Without any, no moments appear."""
        self.flush()
        if self._has_stepped or any(now != first for now, first in self._counts) or not self._link:
            return self.after_run()
        stored, self._is_running = self._link.optimizer.state, False
        for weight, earlier in self._earlier or ():
            stored.pop(weight, None)
            stored.update({} if earlier is None else {weight: earlier})
        return None

    def _array(self, tensor: Tensor) -> NDArray:
        return self._frontend.to_numpy(self._replaced.get(id(tensor), tensor))

    def _share(self, name: str, tensor: Tensor, is_written: bool, is_carried: bool) -> None:
        self.arrays[name] = host = self._array(tensor)
        if is_carried or id(tensor) in self._replaced or not host.flags.c_contiguous:
            self.arrays[name] = host.copy()
            self._staged.append(_Staged(tensor, self.arrays[name], is_written, is_carried))
        self._shared.append(tensor)
        self._written += [tensor] * (is_written and not is_carried)


def _guard(state: State, tensors: list[Tensor]) -> Guard:
    def tables() -> list[Any]:
        stored = state.link.optimizer.state if state.link else {}
        return [vars(state), state.own, stored, *stored.values()]

    def facts() -> Facts:
        return {
            Fact("Storage", "a tensor"): [(x.data_ptr(), x.stride()) for x in tensors],
            Fact("Identity", "the state"): [Same(x) for table in tables() for x in table.values()],
        }

    def watch() -> Test:
        return _native.watch(
            [*([vars(state.link.optimizer)] if state.link else []), *tables()], tensors
        )

    return Guard(facts, watch)
