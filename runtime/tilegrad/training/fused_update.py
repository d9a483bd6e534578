"""Records `optimizer.step()` by its formula, as one update operator for each weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad.frontends.interface import Tensor
from tilegrad.native import _native
from tilegrad.training import refusals
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.capture.python.holders import ATTRIBUTES, ITEMS
from tilegrad_compiler.capture.python.places import Place
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.core.dtypes import FLOAT64, NDArray
from tilegrad_compiler.core.values import Origin, Value, constant
from tilegrad_compiler.training.gradients import clipped
from tilegrad_compiler.training.optimizers import Group, UpdateRule


@dataclass(eq=False)
class _Kept:
    """The tensors that programs use for a weight's state."""

    weight: Tensor
    rule: UpdateRule
    moments: dict[str, Tensor]
    stored: list[Any]
    """What the optimizer has in their places."""


class FusedUpdate:
    """Lasts from trace to trace. The optimizer gets new state only once a step has used it."""

    def __init__(self, link: OptimizerLink, name: str) -> None:
        self.link, self._name, self._frontend = link, name, link.frontend
        self._settings: dict[str, tuple[NDArray, Tensor]] = {}
        self._kept: dict[int, _Kept] = {}
        self._new: dict[_Kept, float] = {}
        """Those that the optimizer lacks, each with its first count."""
        self._form: object = None
        self._generation = 0
        self._has_same_settings: Callable[[], bool] = bool
        self._has_same_state: Callable[[], bool] = bool

    def probe(self) -> int:
        """Hands over the settings. The result changes with all else that a trace depends on."""
        link = self.link
        if not self._has_same_settings():
            for key, number in (settings := link.settings()).items():
                self._setting(key)[0][...] = number
            groups = [(rule, [*map(id, weights)]) for rule, weights in link.groups()]
            hooks = [[*table.values()] for table in self._frontend.step_hooks(link.optimizer)]
            clips = math.isfinite(settings["optimizer.max_grad_norm"])
            form = (
                groups,
                hooks,
                clips,
                refusals.is_wrapped(link.optimizer),
                id(link.optimizer.state),
            )
            if form != self._form:
                self._form, self._generation = form, self._generation + 1
                self._has_same_state = bool
            self._has_same_settings = link.watch()
        if not self._has_same_state():
            self.check_state()
            state = link.optimizer.state
            tables = (table for table in state.values() if isinstance(table, dict))
            self._has_same_state = _native.watch([state, *tables])
        return self._generation

    def check_state(self) -> None:
        """Lets go of the tensors that the optimizer has replaced."""
        for kept in [x for x in self._kept.values() if not self._is_current(x)]:
            self._generation += 1
            self._new.pop(self._kept.pop(id(kept.weight)), None)

    def sync(self) -> None:
        for kept, first in list(self._new.items()) if self._new else ():
            if self._frontend.to_numpy(kept.moments["step"]) != first:
                self.link.moments.store(kept.weight, kept.rule, kept.moments)
                kept.stored = self._stored(kept.weight, kept.rule)
                del self._new[kept]

    def record(self, recorder: Recorder, names: Mapping[int, str], undo: ExitStack) -> None:
        """`names` are the weights'. `undo` is closed at the end of the trace."""
        link, builder, leaves = self.link, recorder.builder, recorder.leaves
        assert leaves
        groups, optimizer = link.groups(), link.optimizer
        found = ((id(w), leaves.get(w)) for _, weights in groups for w in weights)
        gradients = {str(key): recorder.read(g) for key, g in found if g is not None}
        builder.origin = Origin(phase="update")
        if link.shared_settings and math.isfinite(limit := optimizer.max_grad_norm):
            holder = Place(optimizer, ATTRIBUTES, "").holder(recorder.watcher.reach)
            first = holder.contents.get("max_grad_norm", limit) if holder else limit
            gradients = clipped(gradients, self._value(recorder, "max_grad_norm", limit, first))
        for i, ((rule, weights), group) in enumerate(
            zip(groups, optimizer.param_groups, strict=True)
        ):
            refusals.check_weights(optimizer, Group(rule, weights), group, self._frontend.library)
            holder = Place(group, ITEMS, "").holder(recorder.watcher.reach)
            now, before = map(rule.given_settings, (group, holder.contents if holder else group))
            rows = zip(rule.hyperparameters, now, before, strict=True)
            settings = [self._value(recorder, f"{i}.{key}", *pair) for key, *pair in rows]
            for weight in (w for w in weights if str(id(w)) in gradients):
                moments = self._moments(recorder, weight, rule, undo).items()
                prefix = f"{self._name}.{names[id(weight)]}"
                sources = [recorder.state_of(weight)]
                sources += [recorder.state_of(x, f"{prefix}.{key}") for key, x in moments]
                builder.origin = Origin(sources[0].name, phase="update")
                old, *state = (x.alias.read() for x in sources)
                new = rule.apply(old, gradients[str(id(weight))], settings, state)
                for source, value in zip(sources, new, strict=True):
                    source.alias.write(value, with_gradient=False)

    def _setting(self, key: str) -> tuple[NDArray, Tensor]:
        if key not in self._settings:
            with self._frontend.outside_trace():
                self._settings[key] = (array := np.zeros(())), self._frontend.from_numpy(array)
        return self._settings[key]

    def _value(self, recorder: Recorder, key: str, now: Any, first: Any) -> Value:
        """A setting is an input, unless the function itself has assigned it."""
        if (is_followed := hasattr(now, "as_tensor")) and now is not first:
            now = now.as_tensor(np.float64)
        if issubclass(type(now), (recorder.tensor_type, *recorder.number_types)):
            return recorder.read(now).cast(FLOAT64).reshape()
        if now is not first:
            return constant(float(now), FLOAT64)
        array, host = self._setting(f"optimizer.{key}")
        if not is_followed:  # for a group that the function has added
            array[...] = now
        return recorder.state_of(host, f"{self._name}.{key}").initial

    def _stored(self, weight: Tensor, rule: UpdateRule) -> list[Any]:
        return list(map(self.link.optimizer.state.get(weight, {}).get, rule.stored_state))

    def _is_current(self, kept: _Kept) -> bool:
        pairs = zip(self._stored(kept.weight, kept.rule), kept.stored, strict=True)
        return all(now is then for now, then in pairs)

    def _moments(
        self, recorder: Recorder, weight: Tensor, rule: UpdateRule, undo: ExitStack
    ) -> dict[str, Tensor]:
        """The rest of the function finds them in the optimizer."""
        kept = self._kept.get(id(weight))
        if kept is None or kept.rule != rule:
            self._new.pop(kept, None)  # type: ignore[arg-type]
            with self._frontend.outside_trace():
                moments = self.link.moments.of(weight, rule)
                count = float(self._frontend.to_numpy(moments["step"]))
            kept = self._kept[id(weight)] = _Kept(weight, rule, moments, self._stored(weight, rule))
            self._new[kept], self._has_same_state = count, bool
        if kept in self._new and rule.stored_state:
            place, reach = Place(self.link.optimizer.state, ITEMS, weight), recorder.watcher.reach
            undo.callback(place.write_unseen, place.read(), reach)
            ours = {key: kept.moments[key] for key in rule.stored_state}
            place.owner[weight] = place.owner.get(weight, {}) | ours
        return kept.moments
