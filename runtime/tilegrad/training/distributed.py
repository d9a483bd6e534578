"""Data-parallel training over `torch.distributed`."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import distributed

from tilegrad.training.state import State
from tilegrad_compiler.core.dtypes import NDArray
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


def _together(collective: Callable[..., Any], array: NDArray, **keywords: int) -> None:
    try:
        collective(torch.from_numpy(array), **keywords)
    except RuntimeError as error:
        raise Error(
            "Another process has died, or did not answer in time. Start all again from a "
            f"checkpoint; {TIMEOUT_VARIABLE} sets how many seconds to wait. ({error})"
        ) from error


def _add_up(array: NDArray) -> NDArray:
    _together(distributed.all_reduce, array)
    return array


def take_first(array: NDArray) -> NDArray:
    """The first process's array, in whatever type."""
    copy = np.array(array, order="C")
    _together(distributed.broadcast, copy.reshape(-1).view(np.uint8), src=0)
    return copy


def peers_of(state: State, rank: int, count: int) -> Peers:
    """When they first join, all processes take the first one's weights."""

    @cache
    def join_once() -> None:
        join(rank, count)
        for x in map(state.frontend.to_numpy, (*state.model.parameters(), *state.model.buffers())):
            x[...] = take_first(x)

    return Peers(count, _add_up, take_first, join_once)
