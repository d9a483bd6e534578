"""Follows the optimizers and schedulers that a traced function calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

from tilegrad.training import own_numbers
from tilegrad.training.first_state import FirstState
from tilegrad.training.fused_update import FusedUpdate
from tilegrad.training.known_optimizers import Optimizers
from tilegrad.training.optimizers import link_to
from tilegrad.training.own_numbers import OwnNumbers
from tilegrad.training.schedulers import Postponed
from tilegrad_compiler.capture import arithmetic
from tilegrad_compiler.capture.patches import Patch, patched
from tilegrad_compiler.capture.python.holders import ATTRIBUTES, ITEMS
from tilegrad_compiler.capture.python.places import Place
from tilegrad_compiler.capture.recorder import Probe, Recorder
from tilegrad_compiler.core.values import Origin
from tilegrad_compiler.training.step import TracedStep

_SPECIAL_FIRST_STEP = (
    "The first step of {} is unlike its later ones, so one trace cannot stand for both, as it must "
    "with deviceIterations and in an export. Take one step without those first."
)


class Again(BaseException):
    """Ends a trace that the next will do better."""


class Stepping:
    """For one trace."""

    def __init__(self, known: Optimizers, finds_state: bool) -> None:
        self._known, self._frontend, self._finds_state = known, known.frontend, finds_state
        self.first_states: dict[int, FirstState] = {}
        self._fed: dict[int, list[own_numbers.Fed]] = {}
        self._cleared: dict[int, Probe] = {}
        self._tables: dict[int, list[Any]] = {}
        self._syncs: dict[object, Callable[[], object]] = {}
        self._postponed = Postponed(known.unpostponed)
        self._undo, self._is_inside, self.has_learnt = ExitStack(), False, False
        self._stepped: dict[int, int] = {}
        """The count of state of each traced optimizer before its step."""
        self._unrepeatable = ""

    def intercepting(self, recorder: Recorder) -> AbstractContextManager[None]:
        """Must last longer than the trace, which would take the patches for the function's."""
        self._recorder, library = recorder, self._frontend.library
        recorder.update_by_formula = partial(self._by_formula, inherited=True)
        patches: list[Patch] = [
            (library.optim.Optimizer, "__getattribute__", self._of_optimizer),
            (library.optim.lr_scheduler.LRScheduler, "__getattribute__", self._of_scheduler),
            (library.optim.Optimizer, "zero_grad", self._clear_optimizer),
            (library.nn.Module, "zero_grad", _clear_module),
        ]
        return patched(recorder, patches)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around the code that may step."""
        recorder, known = self._recorder, self._known
        has_ended = False
        try:
            with self._own_work():
                for key, numbers in known.traced.items():
                    self._put_in(key, numbers)
            yield
            has_ended = True
        finally:
            with self._own_work():
                self._undo.close()
                recorder.probes += [x for key, x in self._cleared.items() if key not in self._syncs]
                for key, fed in reversed(self._fed.items()):
                    written = own_numbers.take_out(recorder, fed, has_ended)
                    self._syncs[key, "numbers"] = partial(own_numbers.sync, _light(written))
                    self._depend_on(key, _light(fed), self._tables[key])
                    if has_ended:
                        names = known.names_in(known.traced[key].link.optimizer)
                        self.has_learnt |= known.traced[key].note_changes(names)
                for key in [k for k, x in self.first_states.items() if x.is_as_it_was]:
                    del self.first_states[key]
                for state in self.first_states.values() if has_ended else ():
                    state.finish()

    def finish(self, step: TracedStep) -> bool:
        """False if the trace cannot be used, or another would serve better."""
        if not self._postponed.settle(step) or (self.has_learnt and self._can_start_again()):
            return False
        step.syncs += self._syncs.values()
        step.unrepeatable = step.unrepeatable or self._unrepeatable
        return True

    def step(
        self, optimizer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        builder = self._recorder.builder
        with self._own_work():
            self._postponed.note_use(optimizer, is_step=True)
            link = link_to(optimizer, self._frontend)
            is_plain = link.is_plain
        origin = builder.origin
        try:
            if is_plain:
                return self._with_hooks(optimizer, args, kwargs)
            return self._traced(link, partial(original, *args, **kwargs))
        finally:
            builder.origin = origin

    def alone(self, optimizer: Any) -> None:
        """For a function that leaves the step to its caller."""
        with self._own_work():
            original = optimizer.step
        with self.following():
            self._recorder.watcher.add_root(optimizer, "optimizer")
            self.step(optimizer, original)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Unseen by the watcher, and with the optimizers' attributes as they are."""
        was, self._is_inside = self._is_inside, True
        try:
            with self._recorder.watcher.running(False):
                yield
        finally:
            self._is_inside = was

    def _can_start_again(self) -> bool:
        return self._recorder.watcher.is_reversible

    def _is_followed(self, owner: Any) -> bool:
        """One that the function has made is its own business."""
        recorder = self._recorder
        return bool(
            recorder.leaves and not self._is_inside and id(owner) in recorder.watcher.reach.known
        )

    def _of_optimizer(self, recorder: Recorder, original: Any, optimizer: Any, name: str) -> Any:
        found = original(optimizer, name)
        if name in ("step", "param_groups") and self._is_followed(optimizer):
            if name == "step" and id(optimizer) not in self._stepped:
                return update_wrapper(partial(self.step, optimizer, found), found)
            if not self._stepped:
                self._postponed.note_use(optimizer, is_step=False)
        return found

    def _of_scheduler(self, recorder: Recorder, original: Any, scheduler: Any, name: str) -> Any:
        found = original(scheduler, name)
        if not self._is_followed(scheduler) or name == "__class__":
            return found
        if name == "step" and self._can_start_again():
            return partial(self._postponed.step, self._own_work, scheduler, found)
        self._postponed.note_look(scheduler)
        return found

    def _clear_optimizer(
        self, recorder: Recorder, original: Any, optimizer: Any, set_to_none: bool = True
    ) -> None:
        """PyTorch's would look at each gradient, and read all settings."""
        if not (self._is_followed(optimizer) and recorder.leaves):
            return original(optimizer, set_to_none)  # type: ignore[no-any-return]
        with self._own_work():
            weights = _weights_of(optimizer)
            self._cleared[id(optimizer)] = Probe(
                "the optimizer's weights",
                str(recorder.here()),
                partial(_identities, optimizer, weights),
            )
            for weight in weights:
                if set_to_none:
                    recorder.leaves.set(weight, None)
                elif (gradient := recorder.leaves.get(weight)) is not None:
                    gradient.detach_().zero_()
        return None

    def _with_hooks(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooks: Any = tuple((*table.values(),) for table in self._frontend.step_hooks(optimizer))
        self._recorder.watcher.add_root(hooks, "the step hooks")
        args = optimizer, *args
        for hook in (hook for table in hooks[:2] for hook in table):
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        closure = args[1] if args[1:] else kwargs.get("closure")
        with self._recorder.gradient_mode(True):
            loss = closure() if closure else None
        self._by_formula(optimizer)
        for hook in (hook for table in hooks[2:] for hook in table):
            hook(optimizer, args, kwargs)
        return loss

    def _by_formula(self, optimizer: Any, inherited: bool = False) -> bool:
        recorder, known, key = self._recorder, self._known, id(optimizer)
        if key not in recorder.watcher.reach.known or not recorder.leaves:
            return False
        with self._own_work(), recorder.builder.attributing(recorder.builder.origin):
            self._postponed.note_use(optimizer, is_step=True)
            if key not in known.fused:
                link = link_to(optimizer, self._frontend, inherited)
                known.fused[key] = FusedUpdate(link, known.name_of(optimizer))
            update = known.fused[key]
            if key not in self._syncs:
                update.check_state()
                recorder.depend_on("the optimizer's form or state", update.probe)
                self._syncs[key] = update.sync
            for mark in self._frontend.marks_of_a_step:
                Place(optimizer, ATTRIBUTES, mark).write_unseen(True, recorder.watcher.reach)
            update.record(recorder, known.names_in(optimizer), self._undo)
        return True

    def _traced(self, link: Any, call: Callable[[], Any]) -> Any:
        recorder, known, key = self._recorder, self._known, id(optimizer := link.optimizer)
        with self._own_work():
            if key not in known.traced:
                known.traced[key] = OwnNumbers(link, known.name_of(optimizer))
                if self._can_start_again():
                    raise Again
            self._watch_for_first_state(optimizer)
            fusing = [Place(g, ITEMS, "fused") for g in optimizer.param_groups if g.get("fused")]
        outer, self._stepped[key] = recorder.reader.is_in_update, len(optimizer.state)
        recorder.builder.origin = Origin(phase="update")
        try:
            recorder.reader.is_in_update = True
            for place in fusing:  # PyTorch's own kernels for that have no decomposition
                place.write_unseen(None, recorder.watcher.reach)
            with patched(recorder, arithmetic.PATCHES):
                return call()
        finally:
            recorder.reader.is_in_update = outer
            for place in fusing:
                place.write_unseen(True, recorder.watcher.reach)
            if self._stepped.pop(key) < len(optimizer.state) and any(optimizer.state.values()):
                is_ours = key in self._syncs
                self._unrepeatable = (
                    "" if is_ours else _SPECIAL_FIRST_STEP.format(type(optimizer).__name__)
                )

    def _watch_for_first_state(self, optimizer: Any) -> None:
        key, names, table = id(optimizer), self._known.names_in(optimizer), vars(optimizer)
        is_open = self._finds_state and key in self._fed and key not in self.first_states
        if is_open and "state" in table and self._can_start_again():
            state = FirstState(self._recorder, self._known.traced[key], names, self._fed[key])
            self._undo.callback(table.__setitem__, "state", state.real)
            self.first_states[key] = table["state"] = state

    def _put_in(self, key: int, numbers: OwnNumbers) -> None:
        self._known.drop_stale_state(key)
        numbers.note_changes(names := self._known.names_in(numbers.link.optimizer))
        if self._recorder.reader.takes_numbers():
            self._tables[key] = [
                x for x in numbers.link.optimizer.state.items() if type(x[1]) is dict
            ]
            self._fed[key] = numbers.put_in(self._recorder, names)

    def _depend_on(self, key: int, fed: list[own_numbers.Fed], tables: list[Any]) -> None:
        known, optimizer = self._known, self._known.traced[key].link.optimizer
        state, groups = optimizer.state, list(optimizer.param_groups)

        def probe() -> object:
            """Loading a state dict makes new tables, whose numbers and tensors need a new trace."""
            known.drop_stale_state(key)
            now = optimizer.param_groups
            is_same = optimizer.state is state and all(map(operator.is_, now, groups))
            return is_same and all(state.get(k) is x for k, x in tables) and own_numbers.feed(fed)

        self._recorder.depend_on("the optimizer's tables", probe)
        self._recorder.after_each_call.append(partial(known.provisional.pop, key, None))


def _light(numbers: list[own_numbers.Fed]) -> list[own_numbers.Fed]:
    """Without what would keep the trace alive."""
    return [x._replace(number=None) for x in numbers]


def _weights_of(optimizer: Any) -> list[Any]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _identities(optimizer: Any, kept_alive: list[Any]) -> list[int]:
    return list(map(id, _weights_of(optimizer)))


def _clear_module(recorder: Recorder, original: Any, module: Any, set_to_none: bool = True) -> None:
    if not (set_to_none and recorder.leaves):
        return original(module, set_to_none)  # type: ignore[no-any-return]
    for weight in module.parameters():
        recorder.leaves.set(weight, None)
    return None
