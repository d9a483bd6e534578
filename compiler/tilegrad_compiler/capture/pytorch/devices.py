"""Lets a function see its tensors on a GPU, while their stand-ins are on the CPU as ever.

So one set of rules and layouts serves both. Only autocast has other rules there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.errors import Error

HOST = torch.device("cpu")
device_of: Callable[[Tensor], torch.device] = attrgetter("device")
"""For real tensors."""

IN_FLOAT32 = frozenset(
    "__pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist "  # noqa: SIM905
    "erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm "
    "normalize pdist pow reciprocal renorm rsqrt sinh softmax softmin softplus sum tan".split()
)
"""What CUDA's autocast widens, and the CPU's does not."""
_QUESTIONS: dict[Any, Callable[[torch.device], Any]] = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cuda.__get__: lambda device: device.type == "cuda",  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda device: device == HOST,  # type: ignore[attr-defined]
    Tensor.get_device: lambda device: -1 if device == HOST else device.index,
}
_MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as)


class Devices:
    def __init__(self, stand_ins: Callable[[], Iterable[int]]) -> None:
        """`stand_ins` gives the identities of all so far."""
        self.gpu: torch.device | None = None
        self._stand_ins, self._on_host = stand_ins, set[int]()

    def of(self, x: Tensor) -> torch.device:
        if not isinstance(x, private.FakeTensor):
            with private.without_function_modes():
                return HOST if x.is_meta else device_of(x)  # as estimates take them
        return HOST if self.gpu is None or id(x) in self._on_host else self.gpu

    def place(self, stand_in: Tensor, device: torch.device) -> None:
        if device != HOST and device != self.gpu:
            if self.gpu or device.type != "cuda":
                where = f"{self.gpu} and {device}" if self.gpu else device
                raise Error(f"Tensors are on {where}. A step takes the CPU and one CUDA device.")
            self.gpu, self._on_host = device, set(self._stand_ins())
        if self.gpu:
            (self._on_host.add if device == HOST else self._on_host.discard)(id(stand_in))

    def answering(self) -> AbstractContextManager[Any]:
        """A fake tensor's `device` is Python's, and reaches no mode."""
        plain: Any = vars(private.FakeTensor)["device"]

        def device(x: Tensor) -> Any:
            is_asked = self.gpu and active_recorder.get() and private.has_function_modes()
            return self.of(x) if is_asked else plain.fget(x)

        return patch.object(private.FakeTensor, "device", property(device))

    def concerns(self, func: Any, kwargs: dict[str, Any]) -> bool:
        return bool(self.gpu) or "device" in kwargs or func in _MOVES

    def call(
        self, run: Callable[..., Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """`run(func, args, kwargs)` makes a call on the CPU."""
        if func in _QUESTIONS:
            return _QUESTIONS[func](self.of(args[0]))
        given = [x for x in private.leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        source = next((x for x in map(self.of, given) if x != HOST), HOST)
        target = self._target(func, args, kwargs) or source
        if HOST == source == target or target.type == "meta":
            result = run(func, args, kwargs)
        elif func in _MOVES:
            result = self._moved(run, func, args, kwargs, target)
        else:
            kwargs = {**kwargs, "device": HOST} if "device" in kwargs else kwargs
            result = _under_autocast(run, func, args, kwargs)
        is_getter = getattr(func, "__name__", "") == "__get__"
        for y in private.leaves_of(result) if target.type != "meta" and not is_getter else ():
            if isinstance(y, private.FakeTensor) and not any(y is x for x in given):
                self.place(y, target)
        if is_getter and isinstance(result, private.FakeTensor) and target == HOST:
            self.place(result, HOST)
        if func in (private.pack_padded_sequence, private.pad_packed_sequence):
            self.place(result[1], HOST)  # the lengths
        return result

    def _target(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> torch.device | None:
        if func not in _MOVES:
            return self._resolved(kwargs.get("device"))
        named = (x for x in (*args[1:], *kwargs.values()) if type(x) is not bool)
        where = next((x for x in named if isinstance(x, (Tensor, torch.device, str, int))), None)
        usual = {Tensor.cuda: "cuda", Tensor.cpu: "cpu"}.get(func)
        return self._resolved(usual if where is None else where)

    def _resolved(self, where: Any) -> torch.device | None:
        if where is None or isinstance(where, Tensor):
            return where if where is None else self.of(where)
        device = torch.device("cuda", where) if type(where) is int else torch.device(where)
        if device.type == "cuda" and device.index is None:
            return self.gpu or torch.device("cuda", torch.cuda.current_device())
        return HOST if device.type == "cpu" else device

    def _moved(
        self, run: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any], target: Any
    ) -> Any:
        x, *rest = args
        others = (*rest, *kwargs.values())
        types = (getattr(y, "dtype", y) for y in others if isinstance(y, (Tensor, torch.dtype)))
        settings = {"dtype": next(types, x.dtype), "copy": kwargs.get("copy", False)}
        settings["copy"] |= target != self.of(x)
        settings["memory_format"] = kwargs.get("memory_format", torch.preserve_format)
        return run(Tensor.to, (x,), settings)


def _under_autocast(run: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The CPU's takes the settings of CUDA's for one call."""
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    is_on = torch.is_autocast_enabled("cuda")
    if is_on and getattr(func, "__name__", "") in IN_FLOAT32 and kwargs.get("dtype") is None:
        args, kwargs = private.tree_map_only(Tensor, _widened, (args, kwargs))
    try:
        torch.set_autocast_enabled("cpu", is_on)
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        return run(func, args, kwargs)
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
