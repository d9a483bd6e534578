"""`torch.utils.checkpoint`: a function whose values are not kept for the backward pass."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.patches import Patch
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.saved_tensors import kept
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.core.values import Step, Value, current_interpreter, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import step_of
from tilegrad_compiler.operators.gradient_flow import FORGOTTEN


def record_reentrant(
    recorder: StandIns, function: Callable[..., Any], preserve_rng: bool, *args: Any
) -> Any:
    """As in PyTorch, only its results have gradients, and only if one of its inputs needs one."""
    if not (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)):
        with torch.no_grad():
            return function(*args)
    state = torch.get_rng_state()
    kind = recorder.device.type if recorder.device else "cpu"
    autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind))

    def run_again() -> None:
        with torch.random.fork_rng([], preserve_rng), torch.enable_grad(), autocast:
            if preserve_rng:
                torch.set_rng_state(state)
            function(*args)

    known = recorder.tensor_count
    with _forgetting(recorder, run_again):
        result = function(*args)
    outputs = result if isinstance(result, tuple) else (result,)
    aliases = [recorder.alias_of(y) for y in outputs if isinstance(y, Tensor)]
    for x in recorder.tensors_since(known):
        if x.requires_grad and (alias := recorder.alias_of(x)) not in aliases:
            alias.value = op.StopGradient(alias.read())
    return result


@contextmanager
def _non_reentrant(recorder: StandIns, original: Any, frame: Any) -> Iterator[None]:
    """PyTorch's own hooks run the function again, and know how far."""
    hooks, holders = original(frame), []
    pack, unpack = hooks.pack_hook, hooks.unpack_hook

    def described(x: Tensor, usual: Any = frame.metadata_fn) -> Any:
        with private.without_function_modes():  # or one of the two runs would see a GPU
            return usual(x)

    def save(x: Tensor) -> Tensor:
        holders.append(pack(x))
        return kept(x)

    hooks.pack_hook, hooks.unpack_hook, frame.metadata_fn = save, lambda x: x, described
    with _forgetting(recorder, lambda: holders and unpack(holders[0])), hooks:
        yield


PATCHES: list[Patch] = [(*private.CHECKPOINT_HOOK, _non_reentrant)]


@contextmanager
def _forgetting(recorder: StandIns, run_again: Callable[[], object]) -> Iterator[None]:
    """Marks the steps for recomputation.

    The function also runs again when a gradient reaches it, for its effects alone: in eager code,
    a batch norm inside it counts each batch twice.
    """
    builder = recorder.builder
    if current_interpreter() is not builder or builder.origin.phase != "forward":
        yield
        return
    start, known, location = len(builder.graph), recorder.tensor_count, str(recorder.here())
    before = {s.alias: (s.alias.version, s.alias.value) for s in recorder.state.values()}
    yield
    nodes = list(islice(reversed(builder.graph), len(builder.graph) - start))[::-1]
    for node in nodes:
        origin = node.meta["origin"]
        if FORGOTTEN not in dict(origin.hints):
            node.meta["origin"] = origin._replace(hints=(*origin.hints, (FORGOTTEN, start)))
    values = {recorder.read(x) for x in recorder.tensors_since(known) if x.requires_grad}

    def reached(_: Tensor) -> None:
        if reached in recorder.run_in_this_pass:
            return
        recorder.run_in_this_pass.add(reached)
        for source in recorder.state.values():
            version, old = before.get(source.alias, (0, source.initial))
            if source.alias.version > version and _flows(old, list(map(step_of, nodes)), values):
                raise Error(
                    f"This checkpointed function reads {source.name}, which has changed when it "
                    "runs again, so PyTorch's gradient would not be that of the forward pass. "
                    "Use recomputationCheckpoint, or keep that layer outside the checkpoint.",
                    location,
                )
        origin, position = builder.origin, recorder.chance.position
        run_again()
        builder.origin = origin
        if recorder.chance.position != position:
            raise Error(
                "This checkpointed function draws other numbers when it runs again, so PyTorch's "
                "gradient would not be that of the forward pass. Leave preserve_rng_state on.",
                location,
            )

    for value in values:
        recorder.hooks.setdefault(value, OrderedDict())[reached] = reached


def _flows(source: Value, steps: Sequence[Step], targets: set[Value]) -> bool:
    reached = {source}
    for step in steps:
        if not reached.isdisjoint(step.inputs):
            reached.update(step.outputs)
    return not reached.isdisjoint(targets)
