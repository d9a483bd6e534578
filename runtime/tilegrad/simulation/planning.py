"""Traces a model with each layer as a block of its own, and has the simulator place them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.frontends import frontend_of, is_tensor
from tilegrad.poptorch.enums import AutoStage
from tilegrad.poptorch.executor import PoplarExecutor
from tilegrad.poptorch.in_forward.blocks import BeginBlock
from tilegrad.poptorch.in_forward.context import Hinting
from tilegrad.poptorch.lowering import simulator_of
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.placement import ShardedExecution
from tilegrad.poptorch.settings.base import typed
from tilegrad.simulation.plans import Choices, Plan, checkpoint_result, unmark
from tilegrad.simulation.workloads import lowered
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_sim.planning.search import Search
from tilegrad_sim.report.report import OutOfMemoryError

_CONTAINERS = frozenset({"ModuleList", "ModuleDict", "Sequential"})


def find_plan(
    model: Any,
    inputs: tuple[Any, ...],
    named: dict[str, Any],
    ipus: int,
    options: Options,
    optimizer: Any,
) -> Plan:
    """Does the work of `plan`, and leaves the model as it was."""
    if typed("ipus", ipus, int) < 1:
        raise UsageError(f"ipus must be at least 1, not {ipus}.")
    model = model.model if isinstance(model, PoplarExecutor) else model
    frontend_of(model)
    traced = partial(lowered, model, inputs, named, optimizer)
    apart = options.clone()
    apart.setExecutionStrategy(ShardedExecution(AutoStage.AutoIncrement))
    layers = dict(_layers(model, "", _weight(model) / max(ipus, 2)))
    while True:
        with _hooks_restored(model):
            calls = _mark_each(model, layers)
            _, program = traced(apart)
        if max(calls.values(), default=1) == 1:
            break
        layers = {path: layers[path] for path in calls if calls[path] == 1}  # a stage runs once
    trains = optimizer is not None
    flat, settings = simulator_of(options, Cpu(), trains).workload(program)
    blocks = {step.origin.placement.block for step in flat.steps}
    if own := blocks - {"", *layers}:
        raise Error(
            f"The model opens the Block {min(own)!r} itself. plan needs one without blocks."
        )

    settings = replace(settings, replicas=options.replication_factor)  # of this process alone
    names = [path for path in calls if path in blocks] or [""]
    scheme, stages, simulation, again = Search(flat, settings, names, trains).best(int(ipus))
    found = simulation.settings
    choices = Choices(
        stages=stages if len(stages) > 1 else {},
        checkpoints=tuple(scheme.checkpoints),
        replicas=found.replicas,
        count=found.accumulation if trains else found.device_iterations,
        is_training=trains,
        proportions=found.proportions,
        recompute=found.recompute,
        optimizer_off_chip=scheme.optimizer_off_chip,
    )
    simulator = simulator_of(choices.options(options), Cpu(), trains)
    report = simulator.report(flat, again(simulator.pod_for(program)))
    if not report.fits:
        preface = (
            f"No placement on {ipus} IPU{'s' * (ipus > 1)} fits. This one needs least memory.\n"
        )
        raise OutOfMemoryError(report, preface)
    return Plan(choices, options, report)


def _weight(module: Any) -> int:
    return sum(p.numel() for p in module.parameters())


def _layers(module: Any, path: str, most: float) -> Iterator[tuple[str, Any]]:
    """The modules with weights that a stage may begin at. Large ones give way to their parts."""
    for name, child in module.named_children():
        has_parts = any(map(_weight, child.children()))
        if has_parts and (type(child).__name__ in _CONTAINERS or _weight(child) > most):
            yield from _layers(child, f"{path}{name}.", most)
        elif _weight(child):
            yield path + name, child


def _mark_each(model: Any, layers: Mapping[str, Any]) -> Counter[str]:
    """Gives the count of each layer's calls, which tracing fills in their order."""
    calls: Counter[str] = Counter()

    def after(path: str, layer: Any, inputs: Any, result: Any) -> None:
        calls[path] += 1
        if is_tensor(result[0] if isinstance(result, tuple) and result else result):
            with Hinting(optional=True):
                checkpoint_result(layer, inputs, result)

    unmark(model)
    for path, layer in layers.items():
        BeginBlock(layer, path).register_forward_hook(partial(after, path))
    return calls


@contextmanager
def _hooks_restored(model: Any) -> Iterator[None]:
    tables = [table for m in model.modules() for table in (m._forward_pre_hooks, m._forward_hooks)]
    contents = list(map(dict, tables))
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
