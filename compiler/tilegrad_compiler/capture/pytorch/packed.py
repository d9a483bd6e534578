"""Packed sequences, whose lengths PyTorch would read. Here they stay values of the graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.patches import Patch
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.numbers import dim_of
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import computed_from
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions import packing


def _results(recorder: StandIns, x: Tensor, data: Value, counts: Value) -> tuple[Tensor, Tensor]:
    """The first has the gradient of `x`."""
    own = op.Identity(data) if torch.is_grad_enabled() else op.StopGradient(data)
    with recorder.paused():
        (y,) = computed_from([x], [recorder.stand_in(own)])
    return y, recorder.stand_in(op.Identity(counts))


def _pack(recorder: StandIns, x: Tensor, lengths: Tensor, batch_first: bool) -> Sequence[Tensor]:
    operands = recorder.read(x), recorder.read(lengths)
    return _results(recorder, x, *packing.pack(*operands, batch_first))


def _unpack(
    recorder: StandIns, data: Tensor, sizes: Tensor, batch_first: bool, filler: Any, length: Any
) -> Sequence[Tensor]:
    operands = recorder.read(data), recorder.read(sizes)
    y, lengths = _results(
        recorder, data, *packing.unpack(*operands, False, float(filler), dim_of(length))
    )
    return y.transpose(0, 1) if batch_first else y, lengths


CALLS: dict[Any, Callable[..., Any]] = {
    private.pack_padded_sequence: _pack,
    private.pad_packed_sequence: _unpack,
}


def is_packed(args: Sequence[Any]) -> bool:
    """For the arguments of a recurrent layer, where `batch_sizes` comes before the weights."""
    return isinstance(args[3], (list, tuple))


def for_one_time_step(func: Any, data: Tensor, _: Tensor, hx: Any, *rest: Any) -> Sequence[Tensor]:
    """Fake results, for which PyTorch need not know the lengths."""
    batch = (hx if isinstance(hx, Tensor) else hx[0]).shape[1]
    with warnings.catch_warnings(action="ignore"):  # they are about a kernel for padded batches
        outputs, *state = func(data[:1].expand(1, batch, -1), hx, *rest, False)
    return outputs[0, :1].expand(len(data), -1).clone(), *state


def _expected_size(
    recorder: object, original: Any, layer: Any, x: Tensor, sizes: Tensor | None
) -> Any:
    """PyTorch takes the batch size by `int`, which would fix it."""
    if sizes is None:
        return original(layer, x, sizes)
    layers, _, width = original(layer, x, [0])
    return layers, sizes[0].item(), width


PATCHES: list[Patch] = [
    (torch.nn.RNNBase, "get_expected_hidden_size", _expected_size),
    (torch.nn.LSTM, "get_expected_cell_size", _expected_size),
]
