"""The guards on what a trace has taken from the model, its optimizer and its library."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from tilegrad.frontends.interface import Tensor
from tilegrad.jit.arguments import TRAITS, traits
from tilegrad.jit.guards import Fact, Facts, Guard, Same, Test
from tilegrad.native import _native
from tilegrad.training.optimizers import OptimizerLink
from tilegrad.training.state import State
from tilegrad_compiler.capture.attributes import MEMBER_TABLES, Read
from tilegrad_compiler.capture.tracing import Traced

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def guards_of(traced: Traced, state: State) -> Iterator[Guard]:
    yield _on_members(state)
    yield _on_reads(traced.reads)
    yield _on_tensors({name: x.host for name, x in traced.state.items()})
    yield _on_modes(state)
    if state.link:
        yield _on_optimizer(state)


def _on_members(state: State) -> Guard:
    tables = {
        f"{path}.{name}".lstrip("."): getattr(module, name)
        for path, module in state.model.named_modules()
        for name in (*MEMBER_TABLES, *_HOOK_TABLES)
    } | {f"the global hooks {i}": table for i, table in enumerate(state.frontend.global_hooks())}
    return Guard(
        lambda: {
            Fact("Member", f"{name}[{i}]"): (key, Same(member))
            for name, table in tables.items()
            for i, (key, member) in enumerate(table.items())
        },
        lambda: _native.watch(list(tables.values())),
    )


def _on_reads(reads: Sequence[Read]) -> Guard:
    tables = list({id(read.table): read.table for read in reads}.values())
    return Guard(
        lambda: {Fact("Value", read.name, read.location): Same(read.now()) for read in reads},
        lambda: _native.watch(tables),
    )


def _on_tensors(named: Mapping[str, Tensor]) -> Guard:
    facts, tensors = [Fact(what, name) for name in named for what in TRAITS], list(named.values())
    return Guard(
        lambda: dict(zip(facts, chain.from_iterable(traits(tensors)), strict=True)),
        lambda: _native.watch([], tensors, ["requires_grad", "_backward_hooks"]),
    )


def _on_modes(state: State) -> Guard:
    modes = state.frontend.modes

    def watched() -> Test:
        first = modes()
        return lambda: modes() == first

    return Guard(lambda: {Fact("Value", "autocast and the default type"): modes()}, watched)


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
