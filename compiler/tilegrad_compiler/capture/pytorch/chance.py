"""PyTorch's default generator, as `forward` seeds, saves and restores it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.types import from_numpy, to_numpy
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.values import Value, constant, current_interpreter
from tilegrad_compiler.errors import Error

_HOST = torch.default_generator


class Position(NamedTuple):
    seed: int | None
    """None in the step's own stream."""
    streams: int
    host_state: bytes


class Chance:
    """Stands in for the generator. After a seed, each step draws the same.

    Those draws are the host's own, made while tracing, unless they depend on a step's values.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._builder = recorder, recorder.builder
        self._seed: int | None = None
        self._own_state: Value | None = None
        self._most_streams, self._location = 0, ""
        self._saved: dict[int, tuple[Tensor, Position]] = {}
        self._last_seen = _HOST.get_state()

    @contextmanager
    def following(self) -> Iterator[None]:
        try:
            with patch.object(torch.random, "default_generator", _InThisThread(self)):
                yield
            self._refuse_unseen_seed()
            if self._seed is not None:
                if self._most_streams:
                    raise Error(
                        "In eager code, this seed would also fix what the next call draws before "
                        "it. Set it inside torch.random.fork_rng(), or before the first draw.",
                        self._location,
                    )
                self._recorder.after_each_call.append(partial(_HOST.set_state, _HOST.get_state()))
        finally:
            self._go_to(None, max(self._most_streams, self._builder.streams))

    @property
    def position(self) -> Position:
        host_state = b"" if self._seed is None else _bytes(_HOST.get_state())
        return Position(self._seed, self._builder.streams, host_state)

    @property
    def draws_on_host(self) -> bool:
        return self._seed is not None and current_interpreter() is self._builder

    def manual_seed(self, seed: int) -> torch.Generator:
        if current_interpreter() is not self._builder:
            raise Error("A seed cannot be set inside for_loop or cond. Set it before.")
        _HOST.manual_seed(seed)
        self._last_seen, self._location = _HOST.get_state(), str(self._recorder.here())
        self._go_to(_HOST.initial_seed(), 0)
        return _HOST

    def seed(self) -> int:
        raise Error("torch.seed() cannot be traced. Without it, each step draws new numbers too.")

    def get_state(self) -> Tensor:
        state = _HOST.get_state()
        self._saved[id(state)] = state, self.position
        return state

    def set_state(self, state: Tensor) -> None:
        if id(state) not in self._saved:
            raise Error(
                "set_rng_state needs the very tensor that get_rng_state gave in the same call, "
                "since a compiled step has a generator of its own. Use torch.manual_seed."
            )
        self._refuse_unseen_seed()
        seed, streams, _ = self._saved[id(state)][1]
        if (seed, self._seed) != (None, None):
            _HOST.set_state(state)
            self._last_seen = state
        self._go_to(seed, streams)

    def drawn(self, func: private.OpOverload, args: Sequence[Any], kwargs: Any) -> Value | None:
        """The host's result of a random operator, if that is the same in every step."""
        if not self.draws_on_host or "out" in kwargs or kwargs.get("generator"):
            return None
        name, real = private.names_of(func)[0], list(args)
        for i, x in enumerate(args):
            if isinstance(x, Tensor):
                is_unread = i == 0 and name.endswith(("_", "_like"))
                data = None if is_unread else self._builder.known(self._recorder.read(x))
                if x.requires_grad or (data is None and not is_unread):
                    return None
                with private.without_dispatch_modes():
                    real[i] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
                    real[i] = real[i] if data is None else from_numpy(data.copy())
        with private.without_dispatch_modes():
            result = func(*real, **kwargs)
            return constant(to_numpy(result)) if isinstance(result, Tensor) else None

    def _go_to(self, seed: int | None, streams: int) -> None:
        builder = self._builder
        if self._seed is None:
            self._own_state = builder.random_state
            self._most_streams = max(self._most_streams, builder.streams)
        self._seed, builder.streams = seed, streams
        builder.random_state = (
            self._own_state if seed is None else constant([seed % 2**63, 0], INT64)
        )

    def _refuse_unseen_seed(self) -> None:
        now = _bytes(_HOST.get_state())
        fresh = torch.Generator().manual_seed(_HOST.initial_seed()).get_state()
        if now == _bytes(fresh) and now != _bytes(self._last_seen):
            _HOST.set_state(self._last_seen)
            raise Error("`forward` seeds torch.default_generator itself. Call torch.manual_seed.")


def _bytes(state: Tensor) -> bytes:
    with private.without_function_modes(), private.without_dispatch_modes():
        return state.numpy().tobytes()


class _InThisThread:
    """The functions of `torch.random` all come here, under whichever name they were imported."""

    def __init__(self, chance: Chance) -> None:
        self._chance, self._recorder = chance, active_recorder.get()

    def __getattr__(self, name: str) -> Any:
        is_ours = active_recorder.get() is self._recorder and hasattr(self._chance, name)
        return getattr(self._chance if is_ours else _HOST, name)
