"""What all steps on one GPU share: kernels, the libraries' handles, and their working memory."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, cached_property
from threading import RLock
from typing import Any

from tilegrad.backends.cuda.driver import Driver, Function
from tilegrad.backends.cuda.libraries import Blas, Dnn
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import UINT8

_LEAST_WORKSPACE = 32 << 20


class Device:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.driver = gpu, Driver(gpu.number, gpu.stream)
        self._functions: dict[str, Function] = {}
        self._workspaces: list[Any] = []
        """Recorded steps keep using the earlier ones."""
        self.lock = RLock()
        """Held for a launch, since the stream records whatever any thread puts on it."""

    def compile(self, sources: Iterable[str]) -> None:
        if new := [*{*sources} - self._functions.keys()]:
            self._functions.update(zip(new, self.driver.compile(new), strict=True))

    def function(self, source: str) -> Function:
        if source not in self._functions:
            self.compile([source])
        return self._functions[source]

    def workspace(self, size: int) -> int:
        if not self._workspaces or self._workspaces[-1].size < size:
            size = max(_LEAST_WORKSPACE, 1 << (size - 1).bit_length())
            self._workspaces.append(self._gpu.empty((size,), UINT8))
        return int(self._workspaces[-1].address)

    @cached_property
    def blas(self) -> Blas:
        workspace = self.workspace(_LEAST_WORKSPACE), _LEAST_WORKSPACE
        return Blas(self.driver.library("cublas"), self.driver.stream, *workspace)

    @cached_property
    def dnn(self) -> Dnn:
        return Dnn(self.driver.library("cudnn"), self.driver.stream, self.workspace)


device_of = cache(Device)
