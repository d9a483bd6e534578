"""Stand-ins for `torch.ao`'s fake quantizers, whose own code branches on their buffers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import fake_quantize, observer

from tilegrad_compiler.capture.patches import Patch
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.errors import Error

_PER_CHANNEL = (torch.per_channel_symmetric, torch.per_channel_affine)
_SYMMETRIC = (torch.per_channel_symmetric, torch.per_tensor_symmetric)


def _observe(layer: Any, x: Tensor, is_on: Tensor) -> None:
    """Observes in any case, and takes that back if the switch is off."""
    watcher = layer.activation_post_process
    state = [y.data for y in (layer.scale, layer.zero_point, *watcher.buffers())]
    before = [y.clone() for y in state]
    watcher(x.detach())
    for target, new in zip(state, watcher.calculate_qparams(), strict=False):
        target.copy_(new)
    for target, old in zip(state, before, strict=True):
        target.copy_(target.where(is_on, old))


def _quantize(recorder: StandIns, original: Any, layer: Any, X: Tensor) -> Tensor:
    _require_sizes(layer.activation_post_process)
    _observe(layer, X, layer.observer_enabled[0] == 1)
    watcher, grid = layer.activation_post_process, (X, layer.scale, layer.zero_point)
    if layer.is_per_channel:
        y = torch.fake_quantize_per_channel_affine(
            *grid, layer.ch_axis, watcher.quant_min, watcher.quant_max
        )
    else:
        y = torch.fake_quantize_per_tensor_affine(*grid, watcher.quant_min, watcher.quant_max)
    return y.where(layer.fake_quant_enabled[0] == 1, X)


def _quantize_learnably(recorder: StandIns, original: Any, layer: Any, X: Tensor) -> Tensor:
    _require_sizes(layer.activation_post_process)
    is_static, is_on = layer.static_enabled[0] == 1, layer.fake_quant_enabled[0] == 1
    _observe(layer, X, is_static)
    scale, zero_point = layer.scale.data, layer.zero_point.data
    scale.copy_(scale.where(is_static, scale.maximum(layer.eps)))
    if layer.qscheme in _SYMMETRIC:
        zero_point.masked_fill_(is_on, 0)
    for weight in (layer.scale, layer.zero_point):
        recorder.use_only_if(weight, recorder.read(is_on))
    factor = (X.numel() * layer.quant_max) ** -0.5 if layer.use_grad_scaling else 1.0
    grid, limits = (X, layer.scale, layer.zero_point), (layer.quant_min, layer.quant_max)
    if layer.qscheme in _PER_CHANNEL:
        y: Tensor = private.quantize_channels_learnably(*grid, layer.ch_axis, *limits, factor)
    else:
        y = private.quantize_learnably(*grid, *limits, factor)
    return y.where(is_on, X)


def _average(recorder: StandIns, original: Any, watcher: Any, x_orig: Tensor) -> Tensor:
    if x_orig.numel():
        is_first = (watcher.min_val == torch.inf) & (watcher.max_val == -torch.inf)
        extremes = x_orig.detach().to(watcher.min_val.dtype).aminmax()
        for old, new in zip((watcher.min_val, watcher.max_val), extremes, strict=True):
            old.copy_(new.where(is_first, old + watcher.averaging_constant * (new - old)))
    return x_orig


def _grid(recorder: StandIns, original: Any, watcher: Any, low: Tensor, high: Tensor) -> Any:
    """PyTorch reads scalars, and leaves vectors alone."""
    return original(watcher, low.reshape(-1), high.reshape(-1))


def _when_sized(recorder: StandIns, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    _require_sizes(getattr(layer, "activation_post_process", layer))
    return original(layer, *args, **kwargs)


def _require_sizes(watcher: nn.Module) -> None:
    if is_unsized(watcher):
        raise Error(
            "This observer gets the shapes of its buffers in its first call. Call the model once "
            "before wrapping it."
        )


PATCHES: list[Patch] = [
    (fake_quantize.FakeQuantize, "forward", _quantize),
    (fake_quantize.FusedMovingAvgObsFakeQuantize, "forward", _when_sized),
    (private.LearnableFakeQuantize, "forward", _quantize_learnably),
    (observer.MovingAverageMinMaxObserver, "forward", _average),
    (observer.MovingAveragePerChannelMinMaxObserver, "forward", _when_sized),
    (observer.PerChannelMinMaxObserver, "forward", _when_sized),
    (observer.UniformQuantizationObserverBase, private.GRID_OF_RANGE, _grid),
]


def is_unsized(module: nn.Module) -> bool:
    return isinstance(module, observer.PerChannelMinMaxObserver) and not module.min_val.numel()


@contextmanager
def sizing_observers(model: nn.Module) -> Iterator[None]:
    """For a dry run, after which observers of channels have their shapes and have seen nothing.

    A moving average that is not fused has no such state. It keeps what it saw of a parameter, for
    the first step shows it the same, and is otherwise left without shapes.
    """
    watchers = [module for module in model.modules() if is_unsized(module)]
    weights = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    saw_a_weight: dict[nn.Module, bool] = {}

    def note(watcher: nn.Module, args: tuple[Tensor, ...]) -> None:
        saw_a_weight[watcher] = any(args[0].is_set_to(p) for p in weights)

    handles = [watcher.register_forward_pre_hook(note) for watcher in watchers]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
        for watcher in watchers:
            averages = isinstance(watcher, observer.MovingAveragePerChannelMinMaxObserver)
            for name, start in (("min_val", torch.inf), ("max_val", -torch.inf)):
                if not (averages and watcher in saw_a_weight):
                    watcher.get_buffer(name).fill_(start)
                elif not saw_a_weight[watcher]:
                    watcher.get_buffer(name).resize_(0)
