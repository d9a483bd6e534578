"""Calls that reach neither mode, and so are replaced while a model is traced."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.errors import Error


def _swap(recorder: StandIns, original: Any, *tensors: Tensor) -> None:
    raise Error("swap_tensors cannot be traced. Swap the names, or use copy_().")


def _convert(
    recorder: StandIns,
    original: Any,
    module: nn.Module,
    convert: Callable[[Tensor], Tensor],
    recurse: bool = True,
) -> nn.Module:
    """`module.to(x.device)` and its like, where they change no parameter."""
    if any(convert(p) is not p for p in module.parameters(recurse)):
        raise Error("`forward` converts a layer's parameters. Do that before wrapping the model.")
    for layer in module.modules() if recurse else [module]:
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(layer, name, convert(buffer))
    return module


def _seed(recorder: StandIns, original: Any, seed: int) -> Any:
    recorder.draws_before.setdefault("seeding", recorder.builder.streams)
    return original(seed)


def _rewind(recorder: StandIns, original: Any, new_state: Tensor) -> None:
    if recorder.builder.streams:  # otherwise there is no draw to repeat
        recorder.draws_before.setdefault("rewinding", recorder.builder.streams)


def _materialize(recorder: StandIns, original: Any, context: Any, value: bool) -> None:
    recorder.wants_zeros[context] = value
    original(context, value)


_REPLACED: list[tuple[Any, str, Callable[..., Any]]] = [
    (*private.SWAP, _swap),
    (*private.CONVERT, _convert),
    (torch, "manual_seed", _seed),
    (torch.random, "manual_seed", _seed),
    (torch, "set_rng_state", _rewind),
    (torch.random, "set_rng_state", _rewind),
    (torch.autograd.function.FunctionCtx, "set_materialize_grads", _materialize),
]


@contextmanager
def replacing_unseen_calls(recorder: StandIns) -> Iterator[None]:
    def in_this_thread(original: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if active_recorder.get() is recorder:
                return ours(recorder, original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for owner, name, ours in _REPLACED:
            stack.enter_context(
                patch.object(owner, name, in_this_thread(getattr(owner, name), ours))
            )
        yield
    draws = recorder.builder.streams
    if draws > recorder.draws_before.get("rewinding", draws):
        raise Error(
            "`forward` rewinds PyTorch's generator to draw the same numbers again, but a compiled "
            "step has a generator of its own. Draw once and keep the tensor."
        )
    if draws > recorder.draws_before.get("seeding", draws):
        warnings.warn(
            "torch.manual_seed in `forward` has no effect on a compiled step, which draws new "
            "numbers each time. Options.randomSeed seeds those.",
            stacklevel=2,
        )
