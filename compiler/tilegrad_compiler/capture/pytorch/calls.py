"""The function mode, which sees calls before PyTorch splits them into ATen operators."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from tilegrad_compiler.capture.pytorch import lenient, packed, private, scaling
from tilegrad_compiler.capture.pytorch.coarse import COARSE, record_whole, stays_whole
from tilegrad_compiler.capture.pytorch.custom_gradients import backward, inner_gradients
from tilegrad_compiler.capture.pytorch.fast_path import KERNELS
from tilegrad_compiler.capture.pytorch.lowering import LoweringMode, aten
from tilegrad_compiler.capture.pytorch.raw_data import (
    get_data,
    set_data,
    split_unsafely,
    view_unsafely,
)
from tilegrad_compiler.capture.pytorch.redispatch import redispatch_function
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.twins import is_symbolic
from tilegrad_compiler.capture.pytorch.with_symbols import WITH_SYMBOLS, selecting, with_numbers
from tilegrad_compiler.capture.reading import VALUE_UNKNOWN
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.functions.shaping import unbind

_MOST_SYMBOLS = 256


class CallMode(TorchFunctionMode):
    def __init__(self, lowering: LoweringMode, listeners: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._lowering, self._listeners = lowering, listeners

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recorder = self._lowering.recorder
        args, kwargs = recorder.faked(args), recorder.faked(kwargs or {})
        if recorder.devices.concerns(func, kwargs):
            run = partial(self._call, types)
            return recorder.unfaked(recorder.devices.call(run, func, args, kwargs))
        return recorder.unfaked(self._call(types, func, args, kwargs))

    def _call(self, types: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self._lowering.recorder
        if _is_for_a_transform(recorder, func, args):  # which unwraps its tensors below this mode
            return func(*args, **kwargs)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = *selecting(args[0], with_numbers(recorder, args[1])), *args[2:]
        elif func is private.pad and len(args) > 1:
            args = args[0], with_numbers(recorder, tuple(args[1])), *args[2:]
        args, kwargs = lenient.acceptable(recorder, func, args, kwargs)
        if func in KERNELS:
            with self:
                return KERNELS[func](*args, **kwargs)
        if func in _SPECIAL:
            recorder.locate()
            return _SPECIAL[func](recorder, *args, **kwargs)
        if func in COARSE and stays_whole(recorder, func):
            return record_whole(self._lowering, func, args, kwargs)
        if recorder.has_symbols and func in WITH_SYMBOLS and is_symbolic((args, kwargs)):
            return WITH_SYMBOLS[func](recorder, func, *args, **kwargs)
        prefix, _, name = getattr(func, "__name__", "").partition("_foreach_")
        if not prefix and hasattr(Tensor, name):
            return _for_each(name, args, kwargs)
        if getattr(func, "__module__", None) != functional.__name__:
            return _called(func, args, kwargs)
        with self:  # PyTorch turns the mode off for the call, and we want to see inside
            result = redispatch_function(func, types, args, kwargs)
        if func in self._listeners:
            self._listeners[func](result)
        return result


def _is_for_a_transform(recorder: StandIns, func: Any, args: Sequence[Any]) -> bool:
    """The function that `vjp` returns has such tensors even after the transform has ended."""
    if func in _SPECIAL or func in COARSE:
        recorder.each_tensor(args, (tensors := list[Tensor]()).append)
        if any(map(private.is_transformed, tensors)):
            return True
    return private.in_function_transform() and func is not Tensor.register_hook


def _called(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if any(text in str(error) for text in private.READS_STORAGE):
            raise Error(VALUE_UNKNOWN) from None
        raise


def _register_hook(recorder: StandIns, x: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    if not x.requires_grad:
        raise Error("cannot register a hook on a tensor that doesn't require gradient")
    hooks = recorder.hooks.setdefault(recorder.read(x), OrderedDict())
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _require_grad(recorder: StandIns, x: Tensor, requires_grad: bool = True) -> Tensor:
    """Only later uses count towards the gradient, so they get a value of their own."""
    if x.requires_grad != requires_grad:
        alias = recorder.alias_of(x)
        value = alias.read()
        if not requires_grad:
            recorder.suspended_paths[alias], alias.value = value, op.StopGradient(value)
        elif path := recorder.suspended_paths.pop(alias, None):
            alias.value = op.StraightThrough(value, path)
        else:
            alias.value = op.Identity(value)
    return x.requires_grad_(requires_grad)


def _detach_in_place(recorder: StandIns, x: Tensor) -> Tensor:
    """Autograd does this by itself, so no operator reaches the dispatch mode."""
    if x.is_leaf:
        return _require_grad(recorder, x, False).detach_()
    alias = recorder.alias_of(x)
    alias.value = op.StopGradient(alias.read())
    return x.detach_()


def _get_gradient(recorder: StandIns, x: Tensor) -> Tensor | None:
    """An executor's step neither clears nor fills the host's `.grad`, which eager code would."""
    if recorder.leaves:
        return recorder.leaves.get(x)
    if source := recorder.sources.get(id(x)):
        host = source.host
        recorder.depend_on(f"whether {source.name} has a .grad", partial(_has_gradient, host))
        if _has_gradient(host):
            raise Error(
                f"This reads {source.name}.grad, which a compiled step does not keep up to "
                "date. Call zero_grad() before the step, or see gradients with register_hook."
            )
    return x.grad


def _has_gradient(host: Tensor) -> bool:
    with private.without_function_modes():
        return host.is_leaf and host.grad is not None


def _set_gradient(recorder: StandIns, x: Tensor, gradient: Tensor | None) -> None:
    if recorder.leaves:
        recorder.leaves.set(x, gradient)
    elif gradient is not None and x.requires_grad and x.is_leaf:
        raise Error("Assigning to `.grad` cannot be traced. Change a gradient with register_hook.")
    else:
        x.grad = gradient


def _deep_copy(recorder: StandIns, x: Tensor, memo: Any) -> Tensor:
    return _require_grad(recorder, x.detach().clone(), x.requires_grad)


def _numpy(recorder: StandIns, x: Tensor, force: bool = False) -> Any:
    recorder.share(x, array := recorder.elements(x).copy())
    return array


def _for_each(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """`torch._foreach_add_` and its like, as the method of each tensor."""
    results = []
    for i in range(len(args[0])):
        own = [x[i] if isinstance(x, (list, tuple)) else x for x in args]
        factor = {"value": own.pop()} if name.startswith("addc") and len(own) == 4 else {}
        results.append(getattr(Tensor, name)(*own, **factor, **kwargs))
    return results


def _only_element(x: Tensor) -> Tensor:
    if x.numel() != 1:
        raise Error(f"A tensor with {x.numel()} elements cannot be converted to a scalar.")
    return x


def _to_list(recorder: StandIns, x: Tensor) -> Any:
    """A few numbers stay symbols, so that counts can go on to `split`."""
    value = recorder.read(x)
    if fixed(value.size) > _MOST_SYMBOLS or not recorder.reader.may_stay_symbol(value):
        return recorder.elements(x).tolist()

    def listed(part: Value) -> Any:
        return list(map(listed, unbind(part))) if part.ndim else recorder.number(part)

    return listed(value)


def _format(recorder: StandIns, x: Tensor, spec: str) -> str:
    """A scalar shows as its number, as in the name of an expert."""
    is_read = not x.ndim and recorder.reader.may_read and (spec or not x.is_floating_point())
    return format(recorder.elements(x).item(), spec) if is_read else f"{x:{spec}}"


def _refusing(message: str) -> Callable[..., None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise Error(message)

    return refuse


def _one_hot(recorder: StandIns, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch would fix the count of classes that it finds."""
    if num_classes != -1 or tensor.dtype != torch.int64:
        return functional.one_hot(tensor, num_classes).contiguous()
    zeros = tensor.new_zeros(*tensor.shape, recorder.scalar(tensor.max()) + 1)
    return zeros.scatter(-1, tensor.unsqueeze(-1), 1)


def _max_pool1d(_: StandIns, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Without a gradient, eager code has a kernel that fake tensors do not take."""
    pool = (
        (lambda *a, **k: torch.max_pool1d_with_indices(*a, **k)[0])
        if is_symbolic(input)
        else torch.max_pool1d
    )
    y: Tensor = pool(input, *args, **kwargs)
    return y if y.requires_grad else y.contiguous()


_SPECIAL: dict[Any, Callable[..., Any]] = {
    Tensor.register_hook: _register_hook,
    Tensor.register_post_accumulate_grad_hook: _refusing(
        "register_post_accumulate_grad_hook is not supported. Use register_hook."
    ),
    Tensor.data.__get__: get_data,  # type: ignore[attr-defined]
    Tensor.data.__set__: set_data,  # type: ignore[attr-defined]
    **{
        getattr(owner, f"unsafe_{name}"): partial(split_unsafely, name)
        for owner in (torch, Tensor, aten)
        for name in ("chunk", "split", "split_with_sizes")
    },
    aten.unsafe_split.Tensor: partial(split_unsafely, "split"),
    aten.unsafe_split_with_sizes.default: partial(split_unsafely, "split_with_sizes"),
    **dict.fromkeys((aten._unsafe_view, aten._unsafe_view.default), view_unsafely),
    Tensor.grad.__get__: _get_gradient,  # type: ignore[union-attr]
    Tensor.grad.__set__: _set_gradient,  # type: ignore[union-attr]
    Tensor.grad.__delete__: partial(_set_gradient, gradient=None),  # type: ignore[union-attr]
    Tensor.requires_grad.__set__: _require_grad,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _require_grad,
    Tensor.detach_: _detach_in_place,
    torch.detach_: _detach_in_place,
    Tensor.__deepcopy__: _deep_copy,
    Tensor.__bool__: lambda recorder, x: recorder.truth(_only_element(x)),
    Tensor.item: lambda recorder, x: recorder.scalar(_only_element(x)),
    Tensor.tolist: _to_list,
    Tensor.__format__: _format,
    Tensor.numpy: _numpy,
    Tensor.__array__: lambda recorder, x, dtype=None: np.asarray(_numpy(recorder, x), dtype),
    Tensor.backward: backward,
    torch.autograd.backward: backward,
    functional.one_hot: _one_hot,
    torch.max_pool1d: _max_pool1d,
    **{f: partial(lenient.bincount, f) for f in (torch.bincount, Tensor.bincount)},
    **packed.CALLS,
    **scaling.CALLS,
    torch.autograd.grad: inner_gradients,
}
