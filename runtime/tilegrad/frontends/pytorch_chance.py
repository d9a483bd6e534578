"""Takes chance out of a PyTorch model, so that two runs of it can be compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tilegrad_compiler.capture.active import active_recorder, around_host_calls
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.host_operators import runs_on_host
from tilegrad_compiler.capture.pytorch.redispatch import redispatch_function
from tilegrad_compiler.interrupts import answer_ctrl_c
from tilegrad_compiler.training.loss import note_loss

LOSSES = frozenset(
    getattr(functional, name)
    for name in dir(functional)
    if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
)
_DRAWS = frozenset(
    "bernoulli binomial cauchy exponential geometric log_normal multinomial normal poisson rand "  # noqa: SIM905
    "rand_like randint randint_like randn randn_like random randperm uniform".split()
)
_RATE_POSITIONS = {functional.scaled_dot_product_attention: 4} | dict.fromkeys(
    (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), 5
)


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if "dropout" in getattr(func, "__name__", "") and func.__name__ != "native_dropout":
            return args[0] if args else kwargs["input"]
        if len(args) > _RATE_POSITIONS.get(func, len(args)):
            args[_RATE_POSITIONS[func]] = 0.0
        if func is functional.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
        if func is functional.multi_head_attention_forward:
            args[10] = 0.0
        if func in LOSSES and not active_recorder.get():
            with self:  # as the recorder does, which notes a loss inside a loss too
                return note_loss(redispatch_function(func, types, tuple(args), kwargs))
        return func(*args, **kwargs)


class _SharedDraws(private.TorchDispatchMode):
    """The first run leaves its random tensors in `draws`, and later ones take them from there."""

    def __init__(self, draws: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws, self._left, self._is_first = draws, iter(draws), not draws

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not active_recorder.get():  # fake tensors also come here where an exception would abort
            answer_ctrl_c()
            if runs_on_host(func):
                with _seeded_alike():
                    return func(*args, **kwargs or {})
        name = private.names_of(func)[0]
        if name.removesuffix("_") not in _DRAWS:
            return func(*args, **kwargs or {})
        if self._is_first:
            self._draws.append((result := func(*args, **kwargs or {})).detach().clone())
            return result
        return args[0].copy_(next(self._left)) if name.endswith("_") else next(self._left).clone()


@contextmanager
def _seeded_alike() -> Iterator[None]:
    """The host's part of a step runs outside our modes, so both runs give it the same seed."""
    with (
        private.without_function_modes(),
        private.without_dispatch_modes(),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def without_chance(draws: list[torch.Tensor]) -> Iterator[None]:
    token = around_host_calls.set(_seeded_alike)
    try:
        with _WithoutDropout(), _SharedDraws(draws):
            yield
    finally:
        around_host_calls.reset(token)
