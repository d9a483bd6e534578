"""An update that is traced from the optimizer's own code, and follows all micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tilegrad_compiler.capture.leaves import Leaves
from tilegrad_compiler.capture.python.holders import SEQUENCE
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.capture.trees import Branch
from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.values import Array, Origin, Step, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.step import Boundary, TracedStep


class TracedUpdate:
    """It gets new inputs for the gradients, and for the state that `forward` has changed."""

    def __init__(self, recorder: Recorder, update: Callable[[], object]) -> None:
        self._recorder, self._update = recorder, update
        self._boundary, self._changed = Boundary({}, {}), dict[str, Value]()
        self._versions: dict[str, int] = {}
        self._lengths: dict[int, int] = {}

    def record(self, loss: Value, gradients: dict[str, Value], weights: Iterable[Any]) -> None:
        """`weights` are the optimizer's. Those without one of `gradients` have None."""
        recorder, builder, boundary = self._recorder, self._recorder.builder, self._boundary
        sources = {x.name: x for x in recorder.state.values()}
        reached = recorder.reaching([loss], {sources[k].initial: g for k, g in gradients.items()})
        holders = recorder.watcher.reach.holders.values()
        self._lengths = {id(x.owner): len(x.owner) for x in holders if x.kind is SEQUENCE}
        recorder.leaves = leaves = Leaves(recorder)
        for weight in (*weights, *(source.host for source in sources.values())):
            leaves.set(weight, None)
        with builder.attributing(Origin(phase="update")):
            for name, source in sources.items():
                if source.alias.version:
                    self._changed[name] = old = source.alias.read()
                    boundary.state[name] = new = builder.input(f"{name}.now", old)
                    source.alias.write(new, with_gradient=False)
                self._versions[name] = source.alias.version
                if name in gradients and source.initial not in reached:
                    del gradients[name]
                elif name in gradients:
                    boundary.gradients[name] = g = builder.input(f"{name}.grad", gradients[name])
                    leaves.set(source.host, recorder.gradient_tensor(g, False))
            with recorder.watcher.running(True):
                self._update()
        for _, name in leaves.found:
            if name:
                raise Error(f"The optimizer's step reads {name}, which is of no weight of its own.")

    def divide(self, step: TracedStep, is_whole: bool) -> None:
        step.boundary, late = self._boundary, late_values(step.steps, self._boundary)
        versions = {x.name: x.alias.version for x in self._recorder.state.values()}
        for name, y in list(step.changed.items()):
            is_written = versions.get(name, 0) > self._versions.get(name, 0)
            if y in late if name in step.carried else is_written:
                step.updated[name] = step.changed.pop(name)
        kept = step.carried.keys() - step.updated.keys()
        step.changed |= {k: y for k, y in self._changed.items() if k not in kept}
        step.updated = dict(sorted(step.updated.items()))
        own = sorted(name for name in step.state if name.startswith("optimizer."))
        step.state |= {name: step.state.pop(name) for name in own}  # however they were come upon
        for i, write in enumerate(writes := step.effects.writes):
            if write.manner == "append" and isinstance(write.contents, Branch):
                early = self._lengths.get(id(write.owner), len(write.owner)) - len(write.owner)
                if 0 < early < len(write.contents.items) and not is_whole:
                    raise Error(
                        "`forward` and the optimizer append to one list. Give each its own."
                    )
                writes[i] = write._replace(is_in_update=not early)


def late_values(steps: Iterable[Step], boundary: Boundary) -> set[Value | None]:
    late: set[Value | None] = {*boundary.inputs}
    for step in steps:
        if step.origin.phase == "update" or not late.isdisjoint(step.inputs):
            late.update(step.outputs)
    return late


class Parts(NamedTuple):
    micro_batch: TracedStep
    update: Routine
    """It gives the updated state, and then the outputs that the micro-batch lacks."""
    handed_over: Mapping[str, Value]
    """More outputs of the micro-batch: what the update reads of the last one."""


def parts_of(step: TracedStep, boundary: Boundary) -> Parts:
    late = late_values(step.steps, boundary)
    results = [*step.updated.values(), *(y for y in step.outputs.values() if y in late)]
    update = Routine(
        [], live_steps([s for s in step.steps if s.outputs[0] in late], results), results
    )
    given = {*late, *(x.value for x in step.state.values()), step.random_state}
    others = (x for x in update.inputs if x not in given and not isinstance(x, Array))
    handed_over = {f"<handed over {i}>": x for i, x in enumerate(others)}
    outputs = {k: y for k, y in step.outputs.items() if y not in late} | handed_over
    steps = [s for s in step.steps if s.outputs[0] not in late]
    return Parts(replace(step, steps=steps, outputs=outputs), update, handed_over)
