"""Finds the state that an optimizer makes in its first step, so that one program serves all steps.

Each new entry becomes an input as it is assigned. If the step then does what it does with that
state in place from the start, the state can be put there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilegrad.training.own_numbers import Fed, OwnNumbers, array_of
from tilegrad_compiler.capture.python.holders import ITEMS
from tilegrad_compiler.capture.python.places import Place
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.core.dataflow import makers_in_order
from tilegrad_compiler.core.routines import calls_host
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.training.repeating import meaning
from tilegrad_compiler.training.step import TracedStep


class _Table(dict[Any, Any]):
    def __init__(self, born: Callable[[Any, Any, Any], Any]) -> None:
        self._born = born

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value if key in self else self._born(self, key, value))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class FirstState(defaultdict[Any, Any]):
    """Takes the place of an optimizer's `state` for one trace."""

    def __init__(
        self, recorder: Recorder, numbers: OwnNumbers, names: Mapping[int, str], fed: list[Fed]
    ) -> None:
        self.real = numbers.link.optimizer.state
        super().__init__(dict, self.real)
        self._recorder, self._numbers, self._names, self._fed = recorder, numbers, names, fed
        self._settings = {recorder.state_of(x.host).initial for x in fed}
        self._taken = {source.alias for source in recorder.sources.values()}
        self.first: dict[Any, dict[Any, Any]] = {}
        self.is_usable = True
        self.depends_on_settings = False

    @property
    def is_as_it_was(self) -> bool:
        return self.keys() == self.real.keys() and all(x is self.real[k] for k, x in self.items())

    def __missing__(self, weight: Any) -> Any:
        self[weight] = {}
        return self[weight]

    def __setitem__(self, weight: Any, table: Any) -> None:
        if weight in self or type(table) is not dict or id(weight) not in self._names:
            self.is_usable = False
            return super().__setitem__(weight, table)
        self.first[weight] = {}
        super().__setitem__(weight, _Table(partial(self._born, weight)))
        return self[weight].update(table)  # type: ignore[no-any-return]

    def finish(self) -> None:
        """An entry that was assigned again counts as written to."""
        recorder = self._recorder
        for weight, first in self.first.items() if self.is_usable else ():
            for key, old in first.items():
                new = self[weight].get(key)
                if not isinstance(old, recorder.tensor_type):
                    self.is_usable &= new is old
                elif not (isinstance(new, recorder.tensor_type) and self._is_like(new, old)):
                    self.is_usable = False
                elif (alias := recorder.state_of(old).alias) is not recorder.alias_of(new).root:
                    alias.write(recorder.read(new), with_gradient=False)

    def _is_like(self, a: Any, b: Any) -> bool:
        return repr(self._recorder.type_of(a)) == repr(self._recorder.type_of(b))

    def _born(self, weight: Any, table: _Table, key: Any, x: Any) -> Any:
        recorder, prefix = self._recorder, f"{self._names[id(weight)]}."
        self.first[weight][key] = x
        with recorder.watcher.running(False):
            if array_of(x) is not None:
                self._numbers.moving.add(("state", key))
                self._fed.append(self._numbers.fed(recorder, Place(table, ITEMS, key), prefix, x))
                return self._fed[-1].number
            if isinstance(x, recorder.tensor_type) and self._is_made_of_settings(x):
                self.first[weight][key] = self._as_input(x, f"{self._numbers.name}.{prefix}{key}")
            elif not (x is None or type(x) in (bool, str)):
                self.is_usable = False
        return x

    def _is_made_of_settings(self, x: Any) -> bool:
        recorder, seen = self._recorder, set[Value | None]()
        alias = recorder.alias_of(x).root  # PyTorch's factories give a detached twin
        if alias in self._taken or repr(alias.value) != repr(recorder.read(x)):
            return False
        self._taken.add(alias)
        for step in makers_in_order(
            [alias.read()], lambda y: None if y in seen or not y else producer(y)
        ):
            given = {y for y in step.inputs if y and y not in seen and not isinstance(y, Array)}
            if calls_host(step) or not given <= self._settings:
                return False
            self.depends_on_settings |= bool(given)
            seen.update(step.outputs)
        return True

    def _as_input(self, x: Any, name: str) -> Any:
        recorder, frontend = self._recorder, self._numbers.link.frontend
        root = (alias := recorder.alias_of(x)).root
        elements = np.array(recorder.builder.example_of(root.read()))
        if recorder.device and not recorder.is_left_on_host(x):
            with frontend.outside_trace():
                given, elements = (
                    elements,
                    frontend.gpu(recorder.device).empty(elements.shape, elements.dtype),
                )
                elements[...] = given
        with frontend.outside_trace():
            host = frontend.from_numpy(elements)
        source = recorder.state_of(host, name)
        alias.version = -1  # so that it reads its root again
        source.alias, root.value, root.version = root, source.initial, 0
        return host


def does_the_same(first: TracedStep, later: TracedStep) -> bool:
    """`later` was traced with the state in place that `first` has made."""
    is_alike = meaning(_by_state(first), {}, {}) == meaning(_by_state(later), {}, {})
    return is_alike and len(first.effects.writes) <= len(later.effects.writes)


def _by_state(step: TracedStep) -> TracedStep:
    stored = (x for write in step.effects.writes for x in write.tensors if x.carried)
    new = step.changed | step.updated | {x.carried: step.stored[x.output] for x in stored}
    return replace(step, changed={}, updated=dict(sorted(new.items())), carried={})
