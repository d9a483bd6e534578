"""`saved_tensors_hooks`. Our backward pass keeps what it needs, so they must lose nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tilegrad_compiler.capture.patches import Patch, patched
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import DataUse, StandIns
from tilegrad_compiler.core.dtypes import NDArray, promote
from tilegrad_compiler.core.routines import Tracer
from tilegrad_compiler.core.values import Value, interpreting
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.gradient_flow import PASSING

Hook = Callable[[Any], Any]
_EXACT = PASSING | {"Reshape"}


def kept(x: Tensor) -> Tensor:
    """What a node can save without holding itself through its own output."""
    return x if x.is_leaf else x.detach()


def _checked(recorder: StandIns, pack: Hook, unpack: Hook) -> tuple[Hook, Hook]:
    def check(x: Tensor) -> Tensor:
        location, version = str(recorder.here()), private.version_of(x)
        if _loses_elements(recorder, x, pack, unpack):
            recorder.gradient_fault = recorder.gradient_fault or Error(
                "The saved_tensors_hooks around this line do not just hand a tensor back, so "
                "PyTorch's gradient may not be that of the forward pass. Remove them. To save "
                "memory, use torch.utils.checkpoint.",
                location,
            )
        saved = kept(x)
        # Under hooks, autograd no longer complains of a write to what it has saved.
        recorder.data_uses.append(
            DataUse(
                private.next_node_number(),
                lambda other: other is saved and private.version_of(saved) > version,
                location,
            )
        )
        return saved

    return check, lambda x: x


def _loses_elements(recorder: StandIns, like: Tensor, pack: Hook, unpack: Hook) -> bool:
    """Follows the pair on a tensor of unknown elements, apart from the graph."""
    was_paused, recorder.is_paused = recorder.is_paused, False
    try:
        with interpreting(tracer := Tracer()), torch.no_grad():
            x = Value(like.shape, recorder.type_of(like).dtype)
            with private.with_function_modes():
                y = recorder.read(unpack(pack(recorder.stand_in(x, like))))
    except (RuntimeError, TypeError):  # they read the elements
        return True
    finally:
        recorder.is_paused = was_paused
    same = {x}
    for operator, inputs, _, outputs, _ in tracer.steps:
        first = outputs[0]
        is_exact = operator.name == "Cast" and promote(x.dtype, first.dtype) == first.dtype
        is_copy = operator.name == "Where" and _is_true(tracer.known(inputs[0] or x))
        if (is_exact or is_copy or operator.name in _EXACT) and inputs[is_copy] in same:
            same.add(first)
    return y not in same or repr(y) != repr(x)


def _is_true(condition: NDArray | None) -> bool:
    return condition is not None and bool(condition.all())


def _enter(recorder: StandIns, original: Any, hooks: saved_tensors_hooks) -> None:
    if not isinstance(hooks, private.CHECKPOINT_HOOKS):
        hooks = saved_tensors_hooks(*_checked(recorder, hooks.pack_hook, hooks.unpack_hook))
    original(hooks)


_PATCHES: list[Patch] = [(saved_tensors_hooks, "__enter__", _enter)]


@contextmanager
def checking_saving_hooks(recorder: StandIns) -> Iterator[None]:
    around_the_call = private.saving_hooks()
    with (
        patched(recorder, _PATCHES),
        saved_tensors_hooks(*around_the_call) if around_the_call else nullcontext(),
    ):
        yield


def saving_hooks_in_force() -> Hashable:
    """Equal for hooks that are made anew for each call, as those of `save_on_cpu` are."""
    hooks = private.saving_hooks()
    return hooks and tuple(map(_likeness, hooks))


def _likeness(hook: Any) -> tuple[Any, ...]:
    if not hasattr(hook, "__code__"):
        return id(hook), hook
    held = [*(cell.cell_contents for cell in hook.__closure__ or ()), *(hook.__defaults__ or ())]
    plain = (int, float, str, torch.dtype)
    return hook.__code__, *(x if isinstance(x, plain) else type(x) for x in held)
