"""Data-parallel training over `torch.distributed`."""

from __future__ import annotations

import atexit
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import distributed

from tilegrad.training.state import STEPS_OF_A_PROCESS, State
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error, InvalidValueError
from tilegrad_compiler.training.collectives import Peers

TIMEOUT_VARIABLE = "TILEGRAD_DISTRIBUTED_TIMEOUT"


def join(rank: int, count: int) -> None:
    """Starts a gloo process group, unless the script has started its own."""
    if not distributed.is_initialized():
        if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise Error(
                f"This is process {rank} of {count}, but nothing says where the others are. Start "
                "the script with torchrun, or call options.Distributed.disable()."
            )
        distributed.init_process_group("gloo", rank=rank, world_size=count, timeout=_timeout())
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    if (distributed.get_rank(), distributed.get_world_size()) != (rank, count):
        raise Error(f"The options say process {rank} of {count}, and torch.distributed does not.")


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE, "300")
    with suppress(ValueError, OverflowError):
        if float(text) > 0:
            return timedelta(seconds=float(text))
    raise InvalidValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}.")


_BESIDE: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _group() -> Any:
    """The default group, or a gloo group beside it if it takes no tensors of the CPU."""
    if not distributed.is_initialized():
        raise Error("The process group has been destroyed, so this trainingModel cannot go on.")
    if "cpu:" in distributed.get_backend_config():
        return None
    if (world := distributed.group.WORLD) not in _BESIDE:
        _BESIDE[world] = distributed.new_group(backend="gloo", timeout=_timeout())
    return _BESIDE[world]


def _together(collective: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    try:
        collective(*arguments, group=_group(), **keywords)
    except Error:
        raise
    except RuntimeError as error:
        raise Error(
            "Another process has died, or did not answer in time. Start all again from a "
            f"checkpoint; {TIMEOUT_VARIABLE} sets how many seconds to wait. ({error})"
        ) from error


def wait_for_all() -> None:
    _add_up(np.zeros(1))


def _add_up(array: NDArray) -> NDArray:
    _together(distributed.all_reduce, torch.from_numpy(array))
    return array


def take_first(array: NDArray) -> NDArray:
    """The first process's array, in whatever type."""
    copy = np.array(array, order="C")
    _together(distributed.broadcast, torch.from_numpy(copy.reshape(-1).view(np.uint8)), src=0)
    return copy


def _agree(contents: str) -> None:
    """Compares hashes, whose size is the same whatever the processes are about to send."""
    digest = int.from_bytes(hashlib.sha256(contents.encode()).digest()[:7])
    extremes = torch.tensor([digest, -digest], device="cpu")
    _together(distributed.all_reduce, extremes, distributed.ReduceOp.MAX)
    if extremes.sum() == 0:
        return
    texts = [""] * distributed.get_world_size()
    _together(distributed.all_gather_object, texts, contents)
    other = next(rank for rank, text in enumerate(texts) if text != texts[0])
    lines = {rank: texts[rank].splitlines() for rank in (0, other)}
    differences = "".join(
        f"\n  only process {rank} has {line}"
        for rank, own in lines.items()
        for line in sorted(set(own) - set(lines[other - rank]), key=own.index)[:3]
    )
    raise Error(
        "The processes do not train the same model in the same way. Give all the same layers, "
        f"frozen weights and optimizer, or call options.Distributed.disable().{differences}",
        current_origin({}).source,
    )


def peers_of(state: State, rank: int, count: int) -> Peers:
    """When they first join, all processes take the first one's weights."""
    model, has_joined = state.model, False
    if state.process is None:  # the group is younger than the executor
        state.random_state[1] += rank * STEPS_OF_A_PROCESS
        state.process = rank

    def join_once(exchanged: str) -> None:
        nonlocal has_joined
        if has_joined:
            return
        join(rank, count)
        named = [*model.named_parameters(), *model.named_buffers()]
        arrays = dict(sorted((name, state.frontend.to_numpy(x)) for name, x in named))
        lines = [f"the layer {k}, {type(x).__name__}" for k, x in model.named_modules() if k]
        lines += [f"the tensor {k}, {Value(x.shape, x.dtype)}" for k, x in arrays.items()]
        _agree("\n".join([exchanged, "a trainingModel that is new", *sorted(lines)]))
        for x in arrays.values():
            x[...] = take_first(x)
        has_joined = True

    return Peers(count, _add_up, take_first, _agree, join_once)
