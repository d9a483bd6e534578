"""Records one call of a function as steps over its tensors."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from inspect import BoundArguments
from itertools import chain, repeat
from typing import Any, NamedTuple

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.effects import Effects, Outside
from tilegrad_compiler.capture.freedom import Freedom, Layout
from tilegrad_compiler.capture.reading import Read, Reader
from tilegrad_compiler.capture.recorder import Recorder, Tensor
from tilegrad_compiler.capture.trees import Tree, with_tensors
from tilegrad_compiler.core.assumptions import Assumptions
from tilegrad_compiler.core.values import Step, Value, interpreting, op
from tilegrad_compiler.errors import Error, as_our_error
from tilegrad_compiler.graph.nodes import steps_of

tracing_lock = threading.RLock()  # recording patches classes that all threads share
os.register_at_fork(
    before=tracing_lock.acquire,
    after_in_parent=tracing_lock.release,
    after_in_child=tracing_lock.release,
)
_TYPE_TEST = "A free size or value is no `int` to `type()` or `match`. Use `isinstance`."


class State(NamedTuple):
    host: Tensor
    value: Value


@dataclass
class Traced:
    """Steps over named inputs."""

    steps: Sequence[Step]
    arguments: dict[str, Value]
    state: dict[str, State]
    random_state: Value | None
    streams: int

    results: list[Value]
    result_tree: Tree
    changed: dict[str, Value]
    """The last value of each argument and piece of state that is written to."""
    passed: Value | None
    """What must be computed for the function's checks to be made."""

    effects: Effects
    stored: dict[str, Value]
    """What the effects put in Python's objects."""
    carried: dict[str, Value]
    """State that they put another tensor in the place of, and that tensor."""
    reads_offsets: bool
    """Whether it is right only for tensors that lie in storage as new ones do."""
    layouts: dict[int, Layout]
    """Of the arguments that have free sizes, by position."""
    assumptions: Assumptions
    reads: list[Read]
    numbers: set[int]
    """The results that are Python numbers."""
    is_for_one_call: bool
    device: Any
    on_host: set[int]
    """If there is a device: the results that are not on it."""


def capture(
    function: Callable[..., Any],
    call: BoundArguments,
    recorder: Recorder,
    named: Mapping[str, Tensor],
    roots: Mapping[str, Any],
    keeps_objects: bool,
    freedom: Freedom,
) -> Traced:
    """Leaves the objects around the call as they were.

    `named` are host tensors that are to be inputs under these names, whether used or not. `roots`
    are objects that the function holds, by name. With `keeps_objects`, an object that is returned
    and is older than the call stays itself, tensors and all.
    """
    builder, outside, results = recorder.builder, Outside(recorder), list[Tensor]()
    recorder.reader = reader = Reader(recorder, freedom)
    token = active_recorder.set(recorder)
    with tracing_lock:
        try:
            with interpreting(builder), recorder.intercepting():
                for name, tensor in named.items():
                    recorder.state_of(tensor, name)
                passed = with_tensors(
                    call, recorder.tensor_type, partial(_stand_in, recorder, freedom, {})
                )
                for (name, original), (_, argument) in zip(
                    *map(_named, (call, passed)), strict=True
                ):
                    outside.add_argument(name, original, argument)
                for name, host in freedom.counts.items():
                    passed.arguments[name] = recorder.number(
                        recorder.state_of(host, f"<{name}>").initial
                    )
                for path, root in roots.items():
                    recorder.watcher.add_root(root, path)
                try:
                    with recorder.watcher.watching():
                        returned = function(*passed.args, **passed.kwargs)
                finally:
                    outside.note_changes()
                tree = outside.template(returned, results, keeps_objects)
                values = list(map(recorder.read, results))
                recorder.finish()
                is_free = freedom.sizes or freedom.counts or freedom.has_used_data
                if recorder.watcher.type_test and (is_free or builder.named_sizes):
                    raise Error(_TYPE_TEST, location=recorder.watcher.type_test)
                named_sizes = (op.Equal(size, size) for size in builder.named_sizes)
                checks = [*recorder.checks, *reader.checks, *named_sizes]
                passing = reduce(op.And, checks) if checks else None
                effects = outside.finish()
        except Error as error:
            recorder.raise_unsupported()  # the likelier cause
            error.location = error.location or str(builder.origin)
            raise
        except Exception as error:  # such as PyTorch's complaint about a shape
            raise as_our_error(error) from error.__cause__
        finally:
            active_recorder.reset(token)
            outside.undo()
            freedom.has_used_data |= bool(builder.named_sizes)
            freedom.take_back = recorder.watcher.taking_back()
            builder.assumptions.close()
    recorder.raise_unsupported()
    sources = (*recorder.state.values(), *recorder.arguments)
    return Traced(
        steps_of(builder.graph),
        {source.name: source.initial for source in recorder.arguments},
        {source.name: State(source.host, source.initial) for source in recorder.state.values()},
        builder.random_state,
        builder.streams,
        values,
        tree,
        {source.name: source.alias.value for source in sources if source.alias.version},
        passing,
        effects,
        outside.stored,
        outside.carried,
        recorder.reads_offsets,
        {i: source.layout for i, source in enumerate(recorder.arguments) if source.layout},
        builder.assumptions,
        reader.reads,
        {i for i, y in enumerate(results) if isinstance(y, recorder.number_types)},
        reader.is_for_one_call,
        recorder.device,
        {i for i, y in enumerate(results) if recorder.is_left_on_host(y)},
    )


def _stand_in(
    recorder: Recorder, freedom: Freedom, earlier: dict[int, Tensor], tensor: Tensor, name: str
) -> Tensor:
    """A tensor that is given twice is one tensor."""
    free = freedom.sizes.get(len(recorder.arguments), {})
    recorder.arguments.append(source := recorder.source(tensor, name, free))
    for key in vars(tensor).keys() - vars(source.stand_in).keys():  # which the user has added
        setattr(source.stand_in, key, vars(tensor)[key])
        recorder.watcher.unguarded[key] = f"{name}.{key}"
    return earlier.setdefault(id(tensor), source.stand_in)


def _named(call: BoundArguments) -> list[tuple[str, Any]]:
    names = chain(call.signature.parameters, repeat("args"))
    return [*zip(names, call.args, strict=False), *call.kwargs.items()]
