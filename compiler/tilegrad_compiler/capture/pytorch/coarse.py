"""Calls that are recorded whole, where PyTorch would split them into many operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tilegrad_compiler.capture.pytorch import packed, private
from tilegrad_compiler.capture.pytorch.lowering import Call, LoweringMode
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import Twins, is_symbolic
from tilegrad_compiler.functions.registry import FUNCTIONS


def _plainly(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _for_one_time_step(func: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """PyTorch would loop over the whole sequence, even for fake tensors."""
    time = int(rest[-1])
    outputs, *state = func(x.narrow(time, 0, 1), *rest)
    by_time = outputs.transpose(0, time).expand(x.shape[time], -1, -1)
    return by_time.clone(memory_format=torch.contiguous_format).transpose(0, time), *state


def _one_loss_per_sequence(
    func: Any,
    x: Tensor,
    targets: Any,
    frames: Any,
    lengths: Any,
    blank: int = 0,
    how: int = 1,
    *_: Any,
) -> Tensor:
    """PyTorch would read the lengths."""
    x = x.float() if torch.is_autocast_enabled("cpu") and x.itemsize < 4 else x
    return x.sum() if how else x.sum((0, -1))


def _one_product(
    func: Any, a: Tensor, b: Tensor, *_: Any, out_dtype: Any = None, **__: Any
) -> Tensor:
    """On fake tensors, PyTorch would insist on bfloat16."""
    return (a @ (b[0] if a.ndim < b.ndim else b)).to(out_dtype or a.dtype)


def _one_loss_per_row(func: Any, x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """On fake tensors, PyTorch gives a single sample's loss a dimension too many."""
    loss: Tensor = func(x, target, reduction)
    return loss.sum() if x.ndim < 2 else loss


class _Coarse(NamedTuple):
    name: str
    parameters: str = ""
    """Those that PyTorch names differently, or that we take by position alone."""
    fake: Callable[..., Any] = _plainly


COARSE: dict[Any, _Coarse] = {
    functional.linear: _Coarse("linear", "input weight bias"),
    functional.scaled_dot_product_attention: _Coarse(
        "scaled_dot_product_attention", "query key value"
    ),
    private.cross_entropy_loss: _Coarse("cross_entropy_loss", "input target"),
    private.grouped_mm: _Coarse("_grouped_mm", "", _one_product),
    private.multilabel_margin_loss: _Coarse(
        "multilabel_margin_loss", "input target", _one_loss_per_row
    ),
    private.pad: _Coarse("pad", "input"),
    torch.ctc_loss: _Coarse("ctc_loss", "log_probs", _one_loss_per_sequence),
    torch.dropout: _Coarse("dropout", "input p train"),
    **{
        getattr(torch, cell): _Coarse(f"{cell}.input", "", _for_one_time_step)
        for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}


def stays_whole(recorder: StandIns, func: Any) -> bool:
    """Tangents and the host's draws come only with PyTorch's own operators."""
    drops = func in (torch.dropout, functional.scaled_dot_product_attention)
    return not (private.in_forward_mode() or (drops and recorder.chance.draws_on_host))


def record_whole(
    lowering: LoweringMode, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    recorder, (name, parameters, fake), kwargs = lowering.recorder, COARSE[func], dict(kwargs)
    if fake is _for_one_time_step and packed.is_packed(args):
        name, fake = name.replace("input", "data"), packed.for_one_time_step
    args = [*args, *(kwargs.pop(p) for p in parameters.split()[len(args) :] if p in kwargs)]
    recorder.locate()
    with recorder.paused():
        twins = Twins() if recorder.has_symbols and is_symbolic((args, kwargs)) else None
        given, named = twins.of((args, kwargs)) if twins else (args, kwargs)
        result = recorder.each_tensor(fake(func, *given, **named), partial(_no_view, given))
    if torch.is_autocast_enabled("cpu"):  # the casts happen below the function mode
        cast = partial(_as_float, (result[0] if isinstance(result, tuple) else result).dtype)
        args, kwargs = recorder.each_tensor((args, kwargs), cast)
    with recorder.paused():
        return lowering.record(
            FUNCTIONS[name], Call(name, args, kwargs, lambda: result, twins=twins, is_unseen=True)
        )


def _no_view(args: Sequence[Any], y: Tensor) -> Tensor:
    """At a write to a view, autograd would look for its base, which was not recorded."""
    return y.clone() if private.is_view(y) and not any(y is x for x in args) else y


def _as_float(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.to(dtype) if x.is_floating_point() else x
