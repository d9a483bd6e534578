"""PyTorch's CUDA tensors, in the form in which the runtime handles numpy's arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch import private, types
from tilegrad_compiler.core.dtypes import DType, NDArray


class GpuArray:
    """It shares the tensor's storage. What it does not do itself, numpy does on a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor.detach(), types.numpy_type(tensor.dtype)
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.flags = SimpleNamespace(c_contiguous=tensor.is_contiguous() and not tensor.is_neg())

    @property
    def address(self) -> int:
        return self.tensor.data_ptr()

    @property
    def layout(self) -> NDArray:
        """At its addresses, for questions about those alone: the host cannot read there."""
        width = self.dtype.itemsize
        facts = {"data": (self.address, True), "shape": self.shape, "typestr": f"V{width}"}
        strides = tuple(step * width for step in self.tensor.stride())
        interface = facts | {"strides": strides, "version": 3}
        return (
            np.asarray(SimpleNamespace(__array_interface__=interface)) if self.size else np.empty(0)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(types.to_numpy(self.tensor), dtype)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function is np.full_like and args[0] is self:
            shape, dtype = kwargs["shape"], types.TORCH_TYPES[args[2]]
            like = self.tensor if tuple(shape) == self.shape else self.tensor.new_empty(shape)
            return GpuArray(torch.full_like(like, args[1], dtype=dtype))
        args, kwargs = private.tree_map_only(GpuArray, np.asarray, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> GpuArray:
        return GpuArray(self.tensor[index])

    def __setitem__(self, index: Any, new: Any) -> None:
        """From the host, the elements are taken at once, and nothing is waited for."""
        source = new.tensor if isinstance(new, GpuArray) else types.from_numpy(np.array(new))
        self.tensor[index].copy_(source, non_blocking=True)

    def __len__(self) -> int:
        return self.shape[0]

    def __float__(self) -> float:
        return float(self.tensor)

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == np.asarray(other)

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != np.asarray(other)

    def reshape(self, *shape: Any) -> GpuArray:
        return GpuArray(self.tensor.reshape(*shape or [()]))

    def copy(self) -> GpuArray:
        return GpuArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def astype(self, dtype: DType, copy: bool = True) -> GpuArray:
        return GpuArray(self.tensor.to(types.TORCH_TYPES[np.dtype(dtype)], copy=copy))


class Gpu:
    """Steps run on a stream of their own, in order with whichever is PyTorch's current one."""

    memory = "cuda"
    """onnxruntime's name for it."""

    def __init__(self, device: torch.device) -> None:
        self.place, self.number, self._stream = device, device.index, torch.cuda.Stream(device)

    def providers(self) -> list[tuple[str, dict[str, Any]]]:
        settings = {"device_id": self.number, "user_compute_stream": str(self._stream.cuda_stream)}
        return [("CUDAExecutionProvider", settings | {"use_tf32": int(allows_tf32())})]

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.place)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self.place):
                yield
        finally:
            current.wait_stream(self._stream)

    def borrow(self, address: int, size: int) -> Tensor:
        layout = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=self.place)

    def copy_of(self, address: int, shape: Sequence[int], dtype: DType) -> GpuArray:
        if (array := self.empty(shape, dtype)).size:
            octets = array.tensor.view(-1).view(torch.uint8)
            octets.copy_(self.borrow(address, len(octets)))
        return array

    def empty(self, shape: Sequence[int], dtype: DType) -> GpuArray:
        return GpuArray(torch.empty(shape, dtype=types.TORCH_TYPES[dtype], device=self.place))

    def copy(self, targets: Sequence[GpuArray], sources: Sequence[GpuArray]) -> None:
        if targets:
            private.copy_each([x.tensor for x in targets], [x.tensor for x in sources])

    def stack(self, arrays: Sequence[GpuArray]) -> GpuArray:
        return GpuArray(torch.stack([x.tensor for x in arrays]))


def allows_tf32() -> bool:
    """onnxruntime has one switch, so convolutions follow that of products too."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@cache
def gpu_for(device: torch.device) -> Gpu:
    return Gpu(device)
