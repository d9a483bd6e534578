"""Gives Python a value that depends on the data, and has the program check it in each call."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

from tilegrad_compiler.capture.examples import Examples, with_numpy
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.python.watching import Watcher
from tilegrad_compiler.core.assumptions import Condition
from tilegrad_compiler.core.dtypes import BOOL, FLOATS, NDArray
from tilegrad_compiler.core.shapes import Symbol
from tilegrad_compiler.core.values import (
    Array,
    Origin,
    Value,
    current_interpreter,
    interpreting,
    op,
)
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.operators.gradient_flow import PASSING

VALUE_UNKNOWN = (
    "aten::item is only supported in eager mode: this reads a tensor's value, which an IPU, an "
    "export and the body of a loop or a branch cannot. Keep it a tensor (torch.where instead of "
    "`if`), or return it and read it outside the model."
)
_EXACT = PASSING | {"Reshape", "Slice", "Transpose", "Cast"}


class Read(NamedTuple):
    location: str
    answer: str
    is_value: bool
    """Whether the answer is all that was read, so that any other is wrong."""


def complaint_of(number: int) -> str:
    """By which a failed step says which read it was."""
    return f"the answer to read {number} of a tensor's value has changed"


class Recording(Protocol):
    builder: GraphBuilder
    watcher: Watcher

    def here(self) -> Origin: ...

    def locate(self) -> None: ...

    def given(self, value: Value) -> NDArray | None: ...


class Reader:
    def __init__(self, recorder: Recording, freedom: Freedom) -> None:
        self._recorder, self._builder, self._freedom = recorder, recorder.builder, freedom
        self.reads: list[Read] = []
        self.checks: list[Value] = []
        self.is_for_one_call = False
        """Whether Python has got floats, which no later call could be expected to repeat."""
        self.is_in_update = False
        """An optimizer's numbers are many, and come last, so reading them would cost most."""
        builder = self._builder
        self._examples = Examples(self._of_input, freedom.compute or with_numpy)
        builder.example_of = self._example_of
        builder.size_as_number = None if freedom.data else self._size
        builder.assumptions.largest = freedom.largest
        builder.assumptions.check = self._check_condition
        builder.assumptions.locate = lambda: str(recorder.here())

    @property
    def may_read(self) -> bool:
        return self._freedom.reads and current_interpreter() is self._builder

    def elements(self, value: Value) -> NDArray:
        if (data := current_interpreter().known(value)) is not None:
            return data
        self._require_reads(lambda: Error(VALUE_UNKNOWN))
        data = self._example_of(value)
        if value.dtype in FLOATS and not _is_stored(value):
            self._recorder.watcher.note_chance("floats are read", str(self._builder.origin))
            self.is_for_one_call = True
            return data
        expected = Array(data.copy())
        same = op.Equal(value.reshape(*data.shape), expected)
        if value.dtype in FLOATS:
            same = same | (op.IsNaN(value) & op.IsNaN(expected))
        self._check(same, hashlib.blake2b(data.tobytes(), digest_size=16).hexdigest())
        return data

    def truth(self, value: Value) -> bool:
        return bool(self.elements(value.cast(BOOL)).item())

    def may_stay_symbol(self, value: Value) -> bool:
        """Whether a number that is read can flow on without a check."""
        interpreter = current_interpreter()
        is_free = self._freedom.data or (
            self.is_in_update and value.dtype in FLOATS and self.takes_numbers()
        )
        is_free = is_free and interpreter is self._builder
        if is_free := is_free and value.dtype != BOOL and interpreter.known(value) is None:
            self._freedom.has_used_data = True
        return is_free

    def takes_numbers(self) -> bool:
        """Whether an optimizer's may flow through the graph. Without reads, nothing else can do."""
        self._freedom.has_used_data |= self._freedom.data
        return self._freedom.data or not self._freedom.reads

    def presume(self, condition: Value, complaint: str) -> None:
        """For what Python would raise an exception about."""
        self._recorder.locate()
        self.checks.append(op.Assert(condition, complaint=complaint))

    def _size(self, number: Value) -> int:
        self._require_reads(
            lambda: UnsupportedError(
                "its result's size depends on the data (keep a fixed size, and mask with "
                "torch.where)"
            )
        )
        return int(self.elements(number))

    def _require_reads(self, refusal: Callable[[], Error]) -> None:
        self._recorder.locate()
        if not self.may_read:
            raise refusal()

    def _check_condition(self, condition: Condition) -> None:
        """It holds outside a loop's body too, where its unknowns are."""
        with interpreting(self._builder):
            self._check(holding(condition), str(condition), condition.location)

    def _check(self, holds: Value, answer: str, location: str = "") -> None:
        complaint = complaint_of(len(self.reads))
        self.reads.append(Read(location or str(self._builder.origin), answer, not location))
        self.checks.append(op.Assert(holds, complaint=complaint))

    def _example_of(self, value: Value) -> NDArray:
        with self._recorder.watcher.running(False):
            return self._examples(value)

    def _of_input(self, x: Value) -> NDArray:
        if (array := self._recorder.given(x)) is not None:
            return array
        if x is self._builder.random_state and self._freedom.random_state:
            return self._freedom.random_state()
        raise Error("This reads a value that is not known until the step runs, such as a scale.")


def holding(condition: Condition) -> Value:
    """The number stands apart, so that traces which differ in it alone can share a program."""
    terms = dict(condition.difference.terms)
    number = -terms.pop((), 0)
    size = current_interpreter().size_of(Symbol(terms))
    if condition.relation == ">=":
        return size >= number
    return op.Equal(size, number) if condition.relation == "==" else ~op.Equal(size, number)


def _is_stored(value: Value) -> bool:
    """Whether it is part of an input, which no back end rounds in a way of its own."""
    while (step := producer(value)) and step.operator.name in _EXACT:
        value = step.inputs[0] or value
    return step is None
