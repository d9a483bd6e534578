"""Makes sure that one trace stands for several calls in a row, as loops and exports need."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.routines import calls_host, describe
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import NUMPY, Array, Step, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.step import TracedStep

_WHY = (
    "so each micro-batch needs a trace of its own, which deviceIterations, gradientAccumulation, "
    "replicas and exports cannot give it."
)


def is_settled(step: TracedStep) -> bool:
    """Whether the next call is sure to find things as this one did."""
    return not (step.effects.cause or step.effects.unsettled)


def require_repeatable(
    step: TracedStep, trace: Callable[[], TracedStep], host: Callable[[NDArray], Any]
) -> None:
    """A first call may set something up, such as a table, if it computes what later ones do."""
    effects = step.effects
    if effects.cause:
        raise Error(
            f"Here {effects.cause.what}, {_WHY} Draw with PyTorch, or pass a tensor in.",
            effects.cause.location,
        )
    if step.unrepeatable:
        raise Error(step.unrepeatable)
    if not effects.unsettled:
        return
    folded, constants = _folded(step, {})[1], dict[int, Array]()

    def example(name: str) -> Any:
        x = folded.get(step.stored[name], step.stored[name])
        tensor = host(
            x.data.copy() if isinstance(x, Array) else np.zeros(fixed_shape(x.shape), x.dtype)
        )
        constants.update({id(tensor): x} if isinstance(x, Array) else {})
        return tensor

    writes = [write for write in effects.writes if not write.is_to_copy]
    earlier = [write.kind.read(write.owner) for write in writes]
    examples = [[example(x.output) for x in write.tensors] for write in writes]
    try:
        for write, tensors in zip(writes, examples, strict=True):
            write.repeat(tensors, effects.reads.now)
        second = trace()
    finally:
        for write, contents in zip(writes, earlier, strict=True):
            write.kind.write(write.owner, contents)
    if second.effects.unsettled or meaning(step, {}, {}) != meaning(second, constants, {}):
        name, location, *_ = (second.effects.unsettled or effects.unsettled)[0]
        raise Error(
            f"`forward` reads and then changes {name}, {_WHY} Keep it in a buffer that has its "
            "shape from the start (register_buffer).",
            location,
        )


def _folded(
    step: TracedStep, constants: Mapping[int, Array]
) -> tuple[list[Step], dict[Any, Value]]:
    """The steps that are left when these host tensors count as constants, and what is known."""
    known: dict[Any, Value] = {
        x.value: constants[id(x.host)] for x in step.state.values() if id(x.host) in constants
    }
    left = []
    for s in step.steps:
        s = s._replace(inputs=[x and known.get(x, x) for x in s.inputs])
        if calls_host(s) or s.is_symbolic or not all(isinstance(x, Array | None) for x in s.inputs):
            left.append(s)
        else:
            known.update(
                zip(s.outputs, NUMPY.apply(s.operator, s.inputs, s.attributes), strict=True)
            )
    return left, known


def meaning(step: TracedStep, constants: Mapping[int, Array], more: Mapping[str, Value]) -> object:
    """Equal for traces that compute the same, in `more` too."""
    steps, known = _folded(step, constants)
    read = {x for s in steps for x in s.inputs}
    overwritten = {name for name in step.carried if step.state[name].value not in read}
    changed = {name: y for name, y in step.changed.items() if name not in overwritten}
    tables = step.outputs, changed, step.gradients, step.conditions, step.updated, more
    outputs = [known.get(y, y) for table in tables for y in table.values()]
    steps = [  # each trace has host functions of its own
        s._replace(attributes={}) if calls_host(s) else s for s in live_steps(steps, outputs)
    ]
    names: dict[Value, object] = {x: name for name, x in step.arguments.items()}
    names |= {x.value: id(x.host) for x in step.state.values()}
    made = {y for s in steps for y in s.outputs}
    used = (*(x for s in steps for x in s.inputs), *outputs)
    inputs = [x for x in dict.fromkeys(used) if x and x not in made and not isinstance(x, Array)]
    structure, numbers = describe(inputs, steps, outputs)
    appends = sum(write.manner == "append" for write in step.effects.writes)
    return structure, [names.get(x) for x in inputs], [x.data.tobytes() for x in numbers], appends
