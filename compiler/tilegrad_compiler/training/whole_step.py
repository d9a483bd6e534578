"""Traces a function that may call `backward` and its optimizers itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.leaves import Leaves, Slot
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.capture.tracing import capture
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.names import member_names
from tilegrad_compiler.training.narrowing import narrow_early
from tilegrad_compiler.training.step import TracedStep

_ACCUMULATES = (
    "The function finds other gradients than it leaves, so one trace cannot stand for the next "
    "call too, as in an export it must. Start it with zero_grad()."
)


class WholeStep:
    """The function is called in the context that `around` makes."""

    def __init__(
        self,
        recorder: Recorder,
        library: ModuleType,
        function: Callable[..., Any],
        around: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._recorder, self._library = recorder, library
        self._function, self._around = function, around
        self._module_paths: dict[int, str] = {}
        self._gradients: list[tuple[Any, Value | None]] = []
        self._attached: set[int] = set()

    def trace(
        self,
        call: inspect.BoundArguments,
        freedom: Freedom,
        roots: Mapping[str, Any],
        check_module: Callable[[Any], None],
    ) -> TracedStep:
        recorder = self._recorder
        recorder.caller_names = self._module_paths
        recorder.watcher.reach.on_found = partial(self._name_members, check_module)
        narrow = partial(narrow_early, recorder.builder.graph)
        is_free = freedom.data or freedom.reads  # an IPU computes what the function says
        recorder.leaves = leaves = Leaves(recorder, narrow) if is_free else Leaves(recorder)
        run = partial(self._run, leaves, self._library.is_grad_enabled())
        traced = capture(run, call, recorder, {}, roots, True, freedom)
        step = TracedStep(**vars(traced), training=None, attached=self._attached)
        step.carried, step.changed = {}, dict(sorted(step.changed.items()))
        flags = ((x.host.requires_grad, x.stand_in.requires_grad) for x in recorder.arguments)
        step.argument_flags = {i: new for i, (old, new) in enumerate(flags) if new != old}
        step.name_results()
        for owner, g in self._gradients:
            name = "" if g is None else f"<gradient {len(step.stored)}>"
            step.stored |= {} if g is None else {name: g}
            step.left_gradients.append(Slot(owner, name))
        phases = (i for i, s in enumerate(step.steps) if s.origin.phase != "forward")
        step.finish(next(phases, len(step.steps)))
        self._note_gradients(step, leaves.found)
        return step

    def _name_members(self, check: Callable[[Any], None], value: Any, path: str) -> None:
        """A model is found before its layers and weights, which so get their usual names."""
        if issubclass(type(value), self._library.nn.Module) and id(value) not in self._module_paths:
            paths = self._recorder.watcher.reach.paths
            check(value)
            for name, module in value.named_modules(prefix=path):
                paths.setdefault(id(module), self._module_paths.setdefault(id(module), name))
            for name, tensor in member_names(value):
                paths.setdefault(id(tensor), f"{path}.{name}")

    def _run(self, leaves: Leaves, has_gradients: bool, /, *args: Any, **kwargs: Any) -> Any:
        recorder, library = self._recorder, self._library
        with recorder.watcher.running(False):
            for source in recorder.arguments:
                recorder.carry_hooks(source, source.name)
        with recorder.gradient_mode(has_gradients), self._around():
            returned = self._function(*args, **kwargs)
            if (mode := library.is_grad_enabled()) != has_gradients:
                recorder.after_each_call.append(partial(library.set_grad_enabled, mode))
        with recorder.watcher.running(False):
            recorder.raise_unsupported()
            self._gradients = [
                (owner, None if g is None else recorder.read(g)) for owner, g in leaves.assigned()
            ]
            flatten(
                returned, (recorder.tensor_type, *recorder.number_types), results := list[Any]()
            )
            self._attached = {
                i for i, y in enumerate(results) if getattr(y, "requires_grad", False)
            }
        return returned

    def _note_gradients(self, step: TracedStep, found: list[Slot]) -> None:
        """Also puts the state in an order that does not depend on how it was come upon."""
        used = {x for s in step.steps for x in s.inputs}
        used.update(y for table in step.tables.values() for y in table.values())
        step.state = dict(sorted(step.state.items()))
        for owner, name in found:
            is_used = name in step.changed or (name and step.state[name].value in used)
            if name and not is_used:
                del step.state[name]
            step.found_gradients.append(Slot(owner, name))
        before = {_key(owner): name for owner, name in found}
        for owner, name in step.left_gradients:
            if isinstance(owner, int):
                source = self._recorder.arguments[owner]
                if id(source.host) in self._recorder.state:
                    raise Error(
                        f"The argument {source.name} gets a gradient, and the function also "
                        "reaches it in another way, as through an optimizer. Do not pass it."
                    )
            elif (old := before.get(_key(owner))) is not None and (old in step.state or not old):
                step.unrepeatable = _ACCUMULATES if old or name else step.unrepeatable


def _key(owner: Any) -> object:
    return ("argument", owner) if isinstance(owner, int) else id(owner)
