"""Stand-ins, while tracing, for the parts of `torch.nn` that read a tensor's value."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.quantizers import is_unsized, sizing_observers

if TYPE_CHECKING:
    from inspect import BoundArguments


def _batch_norm(layer: nn.BatchNorm1d, original: Any, input: Tensor) -> Any:
    """Without a momentum, the running statistics are plain means over all batches."""
    count, running = layer.num_batches_tracked, (layer.running_mean, layer.running_var)
    is_cumulative = layer.momentum is None and layer.training and layer.track_running_stats
    if count is None or not (is_cumulative and active_recorder.get()):
        return original(layer, input)
    mean, variance = (torch.zeros_like(x) for x in running if x is not None)
    y = functional.batch_norm(input, mean, variance, layer.weight, layer.bias, True, 1.0, layer.eps)
    with torch.no_grad():
        share = 1 / count.add_(1).double()
        for old, new in zip(running, (mean, variance), strict=True):
            assert old is not None
            old.lerp_(new, share.to(old.dtype))
    return y


def _adaptive_softmax(
    layer: nn.AdaptiveLogSoftmaxWithLoss, original: Any, input_: Tensor, target_: Tensor
) -> Any:
    """Computes every cluster, but updates only those that have a target, as the layer does."""
    if not (recorder := active_recorder.get()):
        return original(layer, input_, target_)
    for cluster, low, high in zip(layer.tail, layer.cutoffs, layer.cutoffs[1:], strict=False):
        is_used = recorder.read(((target_ >= low) & (target_ < high)).any())
        for weight in cluster.parameters():
            recorder.use_only_if(weight, is_used)
    everything = layer.log_prob(input_.reshape(target_.numel(), -1))
    output = everything.gather(1, target_.reshape(-1, 1)).reshape(target_.shape)
    return private.AdaptiveSoftmaxOutput(output, -output.mean())


def _is_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Only a hint, for the mask is applied anyway."""
    return bool(is_causal)


@contextmanager
def traceable_layers() -> Iterator[None]:
    swaps: list[tuple[Any, Any]] = [
        (private.BatchNormBase, _batch_norm),
        (nn.SyncBatchNorm, _batch_norm),
        (nn.AdaptiveLogSoftmaxWithLoss, _adaptive_softmax),
    ]
    with ExitStack() as stack:
        for kind, forward in swaps:
            stack.enter_context(patch.object(kind, "forward", partialmethod(forward, kind.forward)))
        stack.enter_context(patch(private.CAUSAL_MASK_DETECTOR, _is_causal))
        yield


def initialize_lazy_layers(model: nn.Module, call: BoundArguments) -> None:
    """Gives them their shapes by a dry run in eval mode, which leaves no other trace."""
    is_lazy = nn.parameter.is_lazy
    members = (*model.parameters(), *model.buffers())
    if not (any(map(is_lazy, members)) or any(map(is_unsized, model.modules()))):
        return
    modes = {module: module.training for module in model.modules()}
    buffers = {name: x.clone() for name, x in model.named_buffers() if not is_lazy(x) and x.numel()}
    args, kwargs = copy.deepcopy((call.args, call.kwargs))
    with torch.no_grad(), sizing_observers(model):
        try:
            model.eval()(*args, **kwargs)
        finally:
            for module, training in modes.items():
                module.training = training
            for name, old in buffers.items():
                model.get_buffer(name).copy_(old)
