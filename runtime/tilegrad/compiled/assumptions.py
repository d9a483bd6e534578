"""The guards on what a trace has taken from the model, its optimizer and its library."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from tilegrad.compiled.arguments import TRAITS, Arguments, traits
from tilegrad.compiled.gradients import guard_on_gradients
from tilegrad.compiled.guards import Change, Fact, Facts, Guard, Test
from tilegrad.compiled.schedules import Scheduled
from tilegrad.frontends.interface import Tensor
from tilegrad.native import _native
from tilegrad.training.optimizers import OptimizerLink
from tilegrad.training.state import State
from tilegrad_compiler.capture.effects import Effects
from tilegrad_compiler.capture.python import chance
from tilegrad_compiler.capture.python.holders import Holder
from tilegrad_compiler.capture.python.reads import Comparison
from tilegrad_compiler.capture.recorder import Probe


def guards_of(scheduled: Scheduled, state: State, arguments: Arguments) -> Iterator[Guard]:
    traced = scheduled.step
    if traced.effects.cause:
        yield _on_chance(traced.effects, *traced.effects.cause)
    yield _OnPython(traced.effects, arguments, {id(x.host) for x in traced.state.values()})
    yield from scheduled.guards
    gradients = {slot.name for slot in traced.found_gradients}
    yield _on_tensors({name: x.host for name, x in traced.state.items() if name not in gradients})
    if gradients:
        yield guard_on_gradients(traced, arguments)
    yield _on_modes(state)
    if probes := [*traced.effects.probes, *([state.frontend.gpu_probe()] if traced.device else [])]:
        yield _on_probes(probes)
    if state.link:
        yield _on_optimizer(state)
    if state.held_modes:
        yield _on_held_modes(state)


def _on_chance(effects: Effects, what: str, location: str) -> Guard:
    def is_unspent() -> bool:
        states = effects.generators.items()
        return not effects.is_spent and all(chance.state_of(k) == x for k, x in states)

    return Guard(lambda: {Fact("Chance", what, location): is_unspent()}, lambda: is_unspent)


class _OnPython(Guard):
    """Holders that have been touched once are compared in each call, and the rest are watched."""

    def __init__(self, effects: Effects, arguments: Arguments, used: set[int]) -> None:
        self._effects, self._arguments, self._reads = effects, arguments, effects.reads
        self._alike = partial(_alike, used, effects.sees_every_look)
        # By now, compile hooks and the recorder have undone their patches.
        for holder in self._reads.holders:
            holder.contents = holder.wanted(holder.owner)
        self._restless: list[Holder] = []
        self._watch_all_but({x for x in self._reads.holders if x.kind.container(x.owner) is None})

    def changes(self) -> list[Change]:
        effects, reads, is_settled = self._effects, self._reads, self._is_settled()
        if len(effects.parts) == len(self._arguments.parts):
            effects.take(self._arguments.parts)
        holders = self._restless if is_settled else reads.holders
        found = Comparison(reads, holders, self._alike)
        if not found.differences:
            reads.current |= {key: new for key, (_, new) in found.replaced.items()}
            if not (is_settled and found.touched.issubset(self._restless)):
                self._watch_all_but(found.touched)
        roots = {key.split()[0] for key in effects.given}
        return [
            Change(Fact("Value", name, location, re.split(r"\W", name)[0] in roots), old, new)
            for name, location, old, new in found.differences
        ]

    def _watch_all_but(self, touched: set[Holder]) -> None:
        holders, given = self._reads.holders, self._effects.given
        touched = touched | {*self._restless, *self._reads.by_owner.get(id(given), ())}
        self._restless = [holder for holder in holders if holder in touched]
        whole, some = list[Any](), list[Any]()
        for holder in holders:
            if holder not in touched:
                container = holder.kind.container(holder.owner)
                if holder.is_whole or not isinstance(container, dict):
                    whole.append(container)
                else:
                    some.append((container, holder.contents))
        self._is_settled = _native.watch(whole, entries=some)
        self.is_untouched = (lambda: False) if touched or self._effects.parts else self._is_settled


def _alike(used: set[int], sees_every_look: bool, old: Tensor, new: Tensor) -> bool:
    if id(old) in used:
        return not old.requires_grad and traits([old]) == traits([new])
    return sees_every_look or bool(old.shape == new.shape and old.dtype == new.dtype)


def _on_probes(probes: Sequence[Probe]) -> Guard:
    def watched() -> Test:
        first = [probe.now() for probe in probes]
        if len(probes) == 1:
            now, expected = probes[0].now, first[0]
            return lambda: now() == expected
        return lambda: [probe.now() for probe in probes] == first

    facts = [Fact("Value", f"{x.name} ({i})", x.location) for i, x in enumerate(probes, 1)]
    return Guard(lambda: {fact: x.now() for fact, x in zip(facts, probes, strict=True)}, watched)


def _on_tensors(named: Mapping[str, Tensor]) -> Guard:
    facts, tensors = [Fact(what, name) for name in named for what in TRAITS], list(named.values())
    return Guard(
        lambda: dict(zip(facts, chain.from_iterable(traits(tensors)), strict=True)),
        lambda: _native.watch(
            [], tensors, ["requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"]
        ),
    )


def _on_modes(state: State) -> Guard:
    modes = state.frontend.modes

    def watched() -> Test:
        first = modes()
        return lambda: modes() == first

    return Guard(
        lambda: {
            Fact("Value", "the modes (autocast, default type, gradients, fast path)"): modes()
        },
        watched,
    )


def _on_held_modes(state: State) -> Guard:
    def is_held() -> bool:
        return bool(state.held_modes)

    return Guard(lambda: {Fact("Value", "the executor's eval mode"): is_held()}, lambda: is_held)


def _on_optimizer(state: State) -> Guard:
    def link() -> OptimizerLink:
        assert state.link
        return state.link

    def facts() -> Facts:
        groups, *whole = link().training()
        found: dict[Fact, Any] = {Fact("Scaling and clipping", "the optimizer"): whole}
        for i, (rule, weights) in enumerate(groups):
            found[Fact("Formula", f"the optimizer's group {i}")] = rule
            found[Fact("Parameter", f"the optimizer's group {i}")] = list(map(id, weights))
        return found

    return Guard(facts, lambda: link().watch(vars(state)))
