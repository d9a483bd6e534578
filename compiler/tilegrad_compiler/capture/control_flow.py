"""Records a function of tensors as the body of a loop or a branch.

What the body writes to tensors from outside must become a result of it. Which those are is known
only once it has run, so a body that has such writes is recorded a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from tilegrad_compiler.capture.aliases import Alias, undone
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.branching import branch
from tilegrad_compiler.operators.control_flow import scan

if TYPE_CHECKING:
    from tilegrad_compiler.capture.recorder import Recorder, Tensor

Body = Callable[..., Sequence[Any]]


class _Writes(Exception):
    """Ends a recording that met more writes than were foreseen."""


class _Bodies:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.written: list[Alias] = []

    def run(self, body: Body, inputs: Sequence[Value], outside: Sequence[Value]) -> list[Value]:
        """The written tensors' new values, whether all checks passed, and the body's results."""
        recorder = self._recorder
        checks, hooks = recorder.checks, len(recorder.hooks)
        recorder.checks = []
        try:
            with undone() as written:
                for alias, value in zip(self.written, outside, strict=True):
                    alias.write(value)
                results = list(map(recorder.read, body(*map(recorder.differentiable, inputs))))
                new = [alias.read() for alias in self.written]
            passed = reduce(op.And, recorder.checks, constant(True))
        finally:
            recorder.checks = checks
        if len(recorder.hooks) > hooks:
            raise Error("A tensor hook cannot be added inside for_loop or cond. Add it outside.")
        if more := [alias for alias in written if alias not in self.written]:
            self.written += more
            raise _Writes
        return [*new, passed, *results]

    def settle(self, attempt: Callable[[list[Value]], list[Value]]) -> list[Tensor]:
        while True:
            try:
                values = attempt([alias.read() for alias in self.written])
                break
            except _Writes:
                continue
        for alias, value in zip(self.written, values, strict=False):
            alias.write(value)
        passed, *results = values[len(self.written) :]
        self._recorder.checks.append(passed)
        return list(map(self._recorder.differentiable, results))


def record_loop(
    recorder: Recorder, count: int, body: Body, tensors: Sequence[Tensor]
) -> list[Tensor]:
    bodies, inputs = _Bodies(recorder), list(map(recorder.read, tensors))

    def turn(carries: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        split = len(bodies.written)
        new = bodies.run(body, carries[split + 1 :], carries[:split])
        new[split] = new[split] & carries[split]
        return new, []

    return bodies.settle(lambda old: scan(turn, [*old, constant(True), *inputs], length=count)[0])


def record_branch(
    recorder: Recorder, condition: Tensor, *ways: tuple[Body, Sequence[Tensor]]
) -> list[Tensor]:
    bodies, choice = _Bodies(recorder), recorder.read(condition)
    runs = [partial(bodies.run, body, list(map(recorder.read, xs))) for body, xs in ways]
    return bodies.settle(lambda old: branch(choice, *(partial(run, old) for run in runs)))
