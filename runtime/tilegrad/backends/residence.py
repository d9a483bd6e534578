"""Keeps state on a provider's device between calls, and fetches it when the host uses it.

While the device has a tensor, the host's object is of a subclass that notices any use. A use
brings all elements back and restores the classes; the next call sends them again.
"""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.interrupts import holding_ctrl_c

Device = tuple[str, int]


@dataclass
class _Resident:
    tensor: Tensor
    kind: type
    host: NDArray
    value: OrtValue | None = None
    is_newer: bool = False
    checksum: int = 0
    """Of the host's elements when they were sent. An edit through an older view changes it."""


def _place(array: NDArray) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _checksum(array: NDArray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8))  # type: ignore[arg-type]


class Residence:
    def __init__(self, frontend: Frontend, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._frontend, self._tensors, self._lock = frontend, tensors, threading.RLock()
        self._residents: dict[int, _Resident] = {}
        self._by_place: dict[tuple[Any, ...], _Resident] = {}
        self._watchers: dict[type, type] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around a call, whose own look at the tensors must not fetch them."""
        with self._lock:
            for resident in self._residents.values():
                object.__setattr__(resident.tensor, "__class__", resident.kind)
            try:
                for tensor in self._tensors():
                    if id(tensor) not in self._residents:
                        host = self._frontend.to_numpy(tensor)  # another device may yield it now
                        if host.size and _place(host) not in self._by_place:
                            resident = _Resident(tensor, type(tensor), host)
                            self._residents[id(tensor)] = self._by_place[_place(host)] = resident
                yield
            finally:
                for resident in self._residents.values():
                    object.__setattr__(resident.tensor, "__class__", self._watcher(resident.kind))

    def value_of(self, array: NDArray, device: Device) -> OrtValue:
        if (resident := self._by_place.get(_place(array))) is None:
            return OrtValue.ortvalue_from_numpy(array)
        if resident.value is None:
            resident.value = OrtValue.ortvalue_from_numpy(array.copy(), *device)
            resident.checksum = _checksum(array)
        return resident.value

    def store(self, changes: Iterable[tuple[NDArray, OrtValue]]) -> None:
        for array, new in changes:
            if (resident := self._by_place.get(_place(array))) is None:
                array[...] = new.numpy()
            else:
                resident.value, resident.is_newer = new, True

    @holding_ctrl_c()
    def fetch_all(self) -> bool:
        """Whether the device had anything newer than the host."""
        with self._lock:
            residents, copied = list(self._residents.values()), False
            for resident in residents:
                is_stale = resident.is_newer and _checksum(resident.host) == resident.checksum
                if is_stale and resident.value is not None:
                    np.copyto(resident.host, resident.value.numpy())
                    copied = True
                object.__setattr__(resident.tensor, "__class__", resident.kind)
                del self._residents[id(resident.tensor)], self._by_place[_place(resident.host)]
            return copied

    def _watcher(self, kind: type) -> type:
        """Any use fetches all tensors, since PyTorch asks only one of an operator's operands."""

        def get(tensor: Tensor, name: str) -> Any:
            self.fetch_all()
            return kind.__getattribute__(tensor, name)  # type: ignore[call-arg]

        def assign(tensor: Tensor, name: str, value: Any) -> None:
            self.fetch_all()
            setattr(tensor, name, value)

        def function(_: type, body: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.fetch_all()
            return body(*args, **kwargs or {})

        if kind not in self._watchers:
            hooks = {"__getattribute__": get, "__setattr__": assign}
            members = {**hooks, "__torch_function__": classmethod(function), "__slots__": ()}
            self._watchers[kind] = type(kind.__name__, (kind,), members)
        return self._watchers[kind]
