"""What the traces of one function have learnt of its optimizers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tilegrad.frontends.interface import Frontend
from tilegrad.training.first_state import FirstState
from tilegrad.training.fused_update import FusedUpdate
from tilegrad.training.optimizers import link_to
from tilegrad.training.own_numbers import OwnNumbers

_MOST_OPTIMIZERS = 16


@dataclass
class Optimizers:
    """Its tables go by identity."""

    frontend: Frontend
    weight_names: Mapping[int, str] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    fused: dict[int, FusedUpdate] = field(default_factory=dict)
    traced: dict[int, OwnNumbers] = field(default_factory=dict)
    provisional: dict[int, tuple[list[Any], list[Any]]] = field(default_factory=dict)
    """State that was made of settings and has not been used: its weights, and those settings."""
    unpostponed: set[int] = field(default_factory=set)
    """Schedulers."""

    def expect(self, optimizer: Any, weight_names: Mapping[int, str]) -> None:
        """Says which is the only one, which spares a trace."""
        key, link = id(optimizer), link_to(optimizer, self.frontend)
        self.weight_names, self.names = weight_names, {key: "optimizer"}
        self.fused = {k: x for k, x in self.fused.items() if k == key}
        numbers = self.traced.get(key) or OwnNumbers(link, "optimizer")
        self.traced = {} if link.is_plain else {key: numbers}

    def give_state(self, key: int, state: FirstState, undo: ExitStack) -> None:
        state.real.update(state.first)
        undo.callback(_forget, state.real, list(state.first))
        if state.depends_on_settings:
            self.provisional[key] = list(state.first), self._settings(key)
            undo.callback(self.provisional.pop, key, None)

    def _settings(self, key: int) -> list[Any]:
        groups = self.traced[key].link.optimizer.param_groups
        return [x for group in groups for x in group.values() if type(x) is float]

    def drop_stale_state(self, key: int) -> None:
        if key in self.provisional and self.provisional[key][1] != self._settings(key):
            _forget(self.traced[key].link.optimizer.state, self.provisional.pop(key)[0])

    def name_of(self, optimizer: Any) -> str:
        for table in self.fused, self.traced:
            for key in list(table)[:-_MOST_OPTIMIZERS]:
                del table[key]
        count = len(self.names)
        return self.names.setdefault(
            id(optimizer), f"optimizer{count + 1}" if count else "optimizer"
        )

    def names_in(self, optimizer: Any) -> dict[int, str]:
        """Of its weights, which are numbered as in its `state_dict` unless a model names them."""
        weights = (x for group in optimizer.param_groups for x in group["params"])
        return {id(x): self.weight_names.get(id(x), f"state.{i}") for i, x in enumerate(weights)}


def _forget(state: dict[Any, Any], weights: list[Any]) -> None:
    for weight in weights:
        state.pop(weight, None)
