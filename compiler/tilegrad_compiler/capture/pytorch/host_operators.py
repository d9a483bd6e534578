"""Operators that the host runs with PyTorch: a user's own, and those that the user asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.types import from_numpy, to_numpy
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.values import Inputs, Value, zeros_like
from tilegrad_compiler.operators.host import HostFunction, call_host

ON_HOST: set[str] = set()
_PYTORCHS_OWN = frozenset({"aten", "prims", "prim", "c10d", "_c10d_functional", "quantized"})

Flat = Callable[..., Sequence[Tensor]]
"""A function from tensors to tensors."""


def runs_on_host(operator: private.OpOverload) -> bool:
    if private.written_arguments(operator) or operator.is_view:
        return False
    return operator.name() in ON_HOST or operator.namespace not in _PYTORCHS_OWN


def host_function(name: str, function: Flat, types: Sequence[Value]) -> HostFunction:
    """Its gradient runs `function` again on the host, under PyTorch's autograd."""

    def run(*arrays: NDArray) -> list[NDArray]:
        with private.without_dispatch_modes(), private.without_function_modes(), torch.no_grad():
            return [to_numpy(y) for y in function(*map(from_numpy, arrays))]

    def backward(gradients: Inputs, inputs: Sequence[Value]) -> Inputs:
        floats = [i for i, x in enumerate(inputs) if x.dtype in FLOATS]
        pulled = _pulled_back(name, function, len(inputs), floats)
        seeds = (g or zeros_like(y) for g, y in zip(gradients, types, strict=True))
        adjoint = host_function(f"The gradient of {name}", pulled, [inputs[i] for i in floats])
        found = dict(zip(floats, call_host(adjoint, *inputs, *seeds), strict=True))
        return [found.get(i) for i in range(len(inputs))]

    return HostFunction(name, run, types, backward)


def _pulled_back(name: str, function: Flat, count: int, floats: Sequence[int]) -> Flat:
    def gradients(*tensors: Tensor) -> Sequence[Tensor]:
        is_nested = torch.is_grad_enabled()  # in the gradient of this gradient
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [x if x.requires_grad else x.clone() for x in tensors[:count]]
            wrt = [inputs[i].requires_grad_() for i in floats]
            pairs = zip(function(*inputs), tensors[count:], strict=True)
            total: Any = sum((y * g).sum() for y, g in pairs if y.is_floating_point())
            if not total.requires_grad:
                return [torch.zeros_like(x) for x in wrt]
            return torch.autograd.grad(total, wrt, create_graph=is_nested, materialize_grads=True)

    return gradients
