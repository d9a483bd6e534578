"""Records one call of a function as steps over its tensors."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from inspect import BoundArguments
from typing import Any, NamedTuple

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.attributes import Read
from tilegrad_compiler.capture.recorder import Recorder, Tensor
from tilegrad_compiler.capture.trees import Tree, flatten, with_tensors
from tilegrad_compiler.core.values import Step, Value, interpreting, op
from tilegrad_compiler.errors import Error, as_our_error
from tilegrad_compiler.graph.nodes import steps_of

tracing_lock = threading.RLock()  # recording patches classes that all threads share
os.register_at_fork(
    before=tracing_lock.acquire,
    after_in_parent=tracing_lock.release,
    after_in_child=tracing_lock.release,
)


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

    reads: list[Read]
    """The Python values that the steps depend on."""
    reads_strides: bool
    """Whether it is right only for tensors that lie in storage as new ones do."""


def capture(
    function: Callable[..., Any],
    call: BoundArguments,
    recorder: Recorder,
    named: Mapping[str, Tensor],
) -> Traced:
    """`named` are host tensors that are to be inputs under these names, whether used or not."""
    builder, results = recorder.builder, list[Tensor]()

    def stand_in(tensor: Tensor, name: str) -> Tensor:
        recorder.arguments.append(source := recorder.source(tensor, name))
        return source.stand_in

    token = active_recorder.set(recorder)
    try:
        with tracing_lock, interpreting(builder), recorder.intercepting():
            for name, tensor in named.items():
                recorder.state_of(tensor, name)
            call = with_tensors(call, recorder.tensor_type, stand_in)
            with recorder.gradient_mode(True):
                tree = flatten(function(*call.args, **call.kwargs), recorder.tensor_type, results)
            values = list(map(recorder.read, results))
            passed = reduce(op.And, recorder.checks) if recorder.checks else None
    except Error as error:
        recorder.raise_unsupported()  # the likelier cause
        error.location = error.location or str(builder.origin)
        raise
    except Exception as error:  # such as PyTorch's complaint about a shape
        raise as_our_error(error) from error.__cause__
    finally:
        active_recorder.reset(token)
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
        passed,
        recorder.reads,
        recorder.reads_strides,
    )
