"""Operators that the host runs with PyTorch: a user's own, and those that the user asks for."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilegrad_compiler.capture.active import around_host_calls
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.types import from_numpy, to_numpy
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.values import Inputs, Value, zeros_like
from tilegrad_compiler.errors import Error
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.operators.host import HostFunction, call_host

ON_HOST: set[str] = set()
_PYTORCHS_OWN = frozenset({"aten", "prims", "prim", "c10d", "_c10d_functional", "quantized"})

Flat = Callable[..., Sequence[Tensor]]
"""A function from tensors to tensors."""

_RANDOM_BYTES = len(torch.get_rng_state())
_MEMO = Value((_RANDOM_BYTES + 4,), np.dtype(np.uint8))
"""One more result of each call: the random state that it began with, and its inputs' checksum."""


def runs_on_host(operator: private.OpOverload) -> bool:
    if private.written_arguments(operator) or operator.is_view:
        return False
    return operator.name() in ON_HOST or operator.namespace not in _PYTORCHS_OWN


def call_pytorch(
    name: str, function: Flat, inputs: Sequence[Value], types: Sequence[Value]
) -> list[Value]:
    """Its gradient runs `function` again, with the same draws, under PyTorch's autograd."""
    function = partial(_within, around_host_calls.get(), function)

    @holding_ctrl_c()
    def run(*arrays: NDArray) -> list[NDArray]:
        with private.without_dispatch_modes(), private.without_function_modes(), torch.no_grad():
            memo = _memo(tensors := list(map(from_numpy, arrays)))
            return [to_numpy(y) for y in (*function(*tensors), memo)]

    def backward(gradients: Inputs, inputs: Sequence[Value], results: Sequence[Value]) -> Inputs:
        floats = {i: x for i, x in enumerate(inputs) if x.dtype in FLOATS}
        seeds = [g or zeros_like(y) for g, y in zip(gradients[:-1], types, strict=True)]
        found = call_pytorch(
            f"The gradient of {name}",
            partial(_pull_back, name, function, list(floats), len(inputs)),
            [*inputs, *seeds, *results],
            list(floats.values()),
        )
        return list(map(dict(zip(floats, found, strict=True)).get, range(len(inputs))))

    return list(call_host(HostFunction(name, run, [*types, _MEMO], backward), *inputs))[:-1]


def _within(context: Callable[[], Any], function: Flat, *tensors: Tensor) -> Sequence[Tensor]:
    with context():
        return function(*tensors)


def checksum(x: Tensor) -> int:
    return zlib.crc32(to_numpy(x).ravel().view(np.uint8).data)


def _memo(inputs: Sequence[Tensor]) -> Tensor:
    total = zlib.crc32(np.array(list(map(checksum, inputs))).data)
    return torch.cat([torch.get_rng_state(), from_numpy(np.array([total], "u4").view(np.uint8))])


def _pull_back(
    name: str, function: Flat, floats: Sequence[int], count: int, *tensors: Tensor
) -> Sequence[Tensor]:
    """Takes the `count` inputs, the results' gradients, the first run's results and its memo."""
    *rest, memo = tensors[count:]
    seeds, first = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    is_nested = torch.is_grad_enabled()  # in the gradient of this gradient
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        inputs = [x if x.requires_grad else x.clone() for x in tensors[:count]]
        torch.set_rng_state(memo[:_RANDOM_BYTES].clone())
        is_same_call = torch.equal(memo, _memo(inputs))  # recomputed inputs may round otherwise
        wrt = [inputs[i].requires_grad_() for i in floats]
        results = function(*map(torch.clone, inputs))  # which it may write to
        if is_same_call and not all(map(_agree, results, first)):
            raise Error(
                f"{name} gave other results when it ran again for its gradient. Let it draw from "
                "PyTorch's default generator only, and keep its state in buffers."
            )
        pairs = zip(results, seeds, strict=True)
        total: Any = sum((y * g).sum() for y, g in pairs if y.is_floating_point())
        if not total.requires_grad:
            return [torch.zeros_like(x) for x in wrt]
        found = torch.autograd.grad(total, wrt, create_graph=is_nested, materialize_grads=True)
        return [g.to_dense() for g in found]


def _agree(again: Tensor, first: Tensor) -> bool:
    """To half of the digits, since PyTorch may choose other kernels when it needs a gradient."""
    if not (again.requires_grad and again.numel()):
        return True
    share = max(torch.finfo(first.dtype).eps, torch.finfo(torch.float32).eps) ** 0.5
    largest = first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(again, first, rtol=0, atol=share * largest, equal_nan=True)
