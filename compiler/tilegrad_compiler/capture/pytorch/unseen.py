"""Calls that reach neither mode, and so are replaced while a model is traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilegrad_compiler.capture.patches import Patch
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


def _from_array(recorder: StandIns, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the array itself can tell whether the user still holds it."""
    tensor = original(*args, **kwargs)
    if args and isinstance(args[0], np.ndarray) and isinstance(tensor, private.FakeTensor):
        for shared in recorder.shared_arrays.get(recorder.alias_of(tensor), ()):
            if np.may_share_memory(shared.array, args[0]):
                shared.array = args[0]
    return tensor


def _materialize(recorder: StandIns, original: Any, context: Any, value: bool) -> None:
    recorder.wants_zeros[context] = value
    original(context, value)


def _power(recorder: StandIns, original: Any, a: Any, b: Any) -> Any:
    """PyTorch would ask whether the base is negative, which reads it."""
    is_number = isinstance(b, (int, float, torch.SymInt, torch.SymFloat))
    if not (is_number and recorder.reader.is_in_update):
        return original(a, b)
    return getattr(a, original.__name__.replace("pow", "float_pow"))(torch.sym_float(b))


PATCHES: list[Patch] = [
    *((torch.SymFloat, name, _power) for name in ("__pow__", "__rpow__")),
    (*private.SWAP, _swap),
    (*private.CONVERT, _convert),
    *((torch, name, _from_array) for name in ("from_numpy", "as_tensor")),
    (torch.autograd.function.FunctionCtx, "set_materialize_grads", _materialize),
]
