"""Puts off a scheduler's step until a call has ended, where the function cannot tell.

Its Python then runs as it is, and costs no trace.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tilegrad_compiler.capture.python.libraries import Scrutiny, scrutiny_of
from tilegrad_compiler.training.step import TracedStep

_IN_EXPORT = "An exported step has its rates as inputs. Step the scheduler outside the function."


class Postponed:
    """For one trace. `refused` are the schedulers that must be traced, by identity."""

    def __init__(self, refused: set[int]) -> None:
        self._refused = refused
        self._steps: list[tuple[Any, Any, Callable[[], object]]] = []
        self._looked_at: set[int] = set()
        """Optimizers whose groups the function has had, and all that it has used too late."""

    def step(
        self,
        unseen: Callable[[], AbstractContextManager[None]],
        scheduler: Any,
        original: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with unseen():
            optimizer = scheduler.optimizer
        if args or kwargs or id(scheduler) in self._refused:
            self.note_use(optimizer, is_step=False)
            return original(*args, **kwargs)
        return self._steps.append((scheduler, optimizer, original))

    def note_use(self, optimizer: Any, is_step: bool) -> None:
        if not is_step or any(optimizer is x for _, x, _ in self._steps):
            self._looked_at.add(id(optimizer))

    def note_look(self, scheduler: Any) -> None:
        if any(scheduler is x for x, _, _ in self._steps):
            self._looked_at.add(id(scheduler))

    def settle(self, step: TracedStep) -> bool:
        """False if the function could have told after all."""
        reads, count = step.effects.reads, len(self._refused)
        for scheduler, optimizer, original in self._steps:
            groups = optimizer.param_groups
            is_held = any(reads.references[id(x)] > (id(groups) in reads.by_owner) for x in groups)
            may_read_writes = step.effects.unsettled and _has_users_code(scheduler)
            if is_held or may_read_writes or {id(scheduler), id(optimizer)} & self._looked_at:
                self._refused.add(id(scheduler))
            step.effects.after_each_call.append(original)
            step.unrepeatable = _IN_EXPORT
        return len(self._refused) == count


def _has_users_code(scheduler: Any) -> bool:
    held = [y for x in vars(scheduler).values() for y in (x if isinstance(x, list) else [x])]
    inner = [x for x in held if hasattr(x, "get_last_lr")]
    is_own = scrutiny_of(type(scheduler).__module__) is Scrutiny.FULL
    return is_own or any(map(callable, held)) or any(map(_has_users_code, inner))
