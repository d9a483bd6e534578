"""Serves the `Launch` nodes of a session. launcher.cpp is the other side."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_bool, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import onnx

from tilegrad.backends.cuda.calls import Call, usual_source
from tilegrad.backends.cuda.device import Device
from tilegrad.backends.cuda.recipes import LAUNCH, Recipe
from tilegrad.backends.image import all_nodes
from tilegrad.native import _native

LIBRARY = str(Path(_native.__file__).with_name("launcher.so"))
_KEPT_CALLS = 64  # for each node
_sites: WeakValueDictionary[int, _Site] = WeakValueDictionary()


class Launches:
    """`model` can be run for as long as this object lives."""

    def __init__(self, model: bytes, device: Device, tf32: tuple[bool, bool]) -> None:
        loaded, self._failures = onnx.ModelProto.FromString(model), list[BaseException]()
        self._sites: list[_Site] = []
        self.kinds = {node.name: node.op_type for node in all_nodes(loaded.graph)}
        self.others = {*self.kinds.values()} - {LAUNCH}
        """The operators that are the provider's."""
        for node in (x for x in all_nodes(loaded.graph) if x.op_type == LAUNCH):
            recipe = Recipe.from_text(node.attribute.pop().s)
            self._sites.append(site := _Site(recipe, device, tf32, self._failures))
            node.attribute.append(onnx.helper.make_attribute("number", id(site)))
            _sites[id(site)], self.kinds[node.name] = site, recipe.kind
        self.model: bytes = loaded.SerializeToString()
        device.compile(filter(None, (usual_source(site.recipe) for site in self._sites)))
        _library()

    def follow_each_with(self, action: Callable[[], None]) -> None:
        for site in self._sites:
            site.afterwards = action

    def failure(self) -> BaseException | None:
        """What has ended the latest run, if that was a launch."""
        return self._failures.pop() if self._failures else None


class _Site:
    def __init__(
        self, recipe: Recipe, device: Device, tf32: tuple[bool, bool], failures: list[BaseException]
    ) -> None:
        @lru_cache(_KEPT_CALLS)
        def prepared(*sizes: int) -> tuple[Call, list[Any]]:
            call = Call(recipe, dict(zip(recipe.unknowns, sizes, strict=True)), device, tf32)
            return call, [(c_int64 * len(y.shape))(*y.shape) for y in call.results]

        self.recipe, self.failures, self._prepared = recipe, failures, prepared
        self.afterwards: Callable[[], None] | None = None

    def launch(self, run: int, operands: Sequence[int]) -> bool:
        """False if onnxruntime has no memory for a result."""
        count, addresses, address = len(self.recipe.unknowns), list(operands[1:]), c_int64()
        call, shapes = self._prepared(*(c_int64 * count).from_address(operands[0]))
        for position, shape in enumerate(shapes):
            if not _library().Allocate(run, position, shape, len(shape), byref(address)):
                return False
            addresses.append(address.value)
        call.launch(addresses)
        if self.afterwards:
            self.afterwards()
        return True


def _handle(number: int, run: int, operands: Any, count: int) -> bool:
    site = _sites[number]
    try:
        return site.launch(run, operands[:count])
    except BaseException as error:  # none can pass through onnxruntime
        site.failures.append(error)
        return False


_HANDLER = ctypes.CFUNCTYPE(c_bool, c_int64, c_void_p, POINTER(c_int64), c_size_t)(_handle)


@cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(LIBRARY)
    library.Allocate.argtypes = c_void_p, c_size_t, c_void_p, c_size_t, c_void_p
    library.Allocate.restype = c_bool
    library.SetHandler(_HANDLER)
    return library
