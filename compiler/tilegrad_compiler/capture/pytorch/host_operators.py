"""Operators that the host runs with PyTorch: a user's own, and those that the user asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.types import from_numpy, to_numpy
from tilegrad_compiler.capture.trees import Tree, flatten, unflatten
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Inputs, Value, zeros_like
from tilegrad_compiler.errors import Error
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.operators.host import HostFunction, call_host

if TYPE_CHECKING:
    from tilegrad_compiler.capture.pytorch.recorder import TorchRecorder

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

    @holding_ctrl_c()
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


def record_layer_on_host(
    recorder: TorchRecorder, name: str, layer: Any, args: Any, kwargs: Any
) -> Any:
    """A module's parameters become operands, so that they train. Its buffers stay on the host."""
    is_module = isinstance(layer, torch.nn.Module)
    tensors: list[Tensor] = []
    tree = flatten(
        (args, kwargs, dict(layer.named_parameters()) if is_module else {}), Tensor, tensors
    )
    buffers = {key: recorder.type_of(x) for key, x in layer.named_buffers()} if is_module else {}

    def call(inputs: Sequence[Tensor], state: dict[str, Tensor]) -> tuple[Tree, list[Tensor]]:
        args, kwargs, weights = unflatten(tree, iter(inputs))
        run = partial(torch.func.functional_call, layer, weights | state) if is_module else None
        results: list[Tensor] = []
        returned = run(args, kwargs) if run else layer(*args, **kwargs)
        return flatten(returned, Tensor, results), results

    def in_step(*inputs: Tensor) -> list[Tensor]:
        is_repeat = is_module and torch.is_grad_enabled()  # for the gradient, which must not count
        return call(
            inputs, {key: x.clone() for key, x in layer.named_buffers()} if is_repeat else {}
        )[1]

    def zeros(like: Value) -> Tensor:
        return from_numpy(np.zeros(fixed_shape(like.shape), like.dtype))

    recorder.locate()
    values = list(map(recorder.read, tensors))
    with private.without_dispatch_modes(), private.without_function_modes(), torch.no_grad():
        token = active_recorder.set(None)
        try:
            result_tree, examples = call(
                list(map(zeros, values)), {k: zeros(x) for k, x in buffers.items()}
            )
        finally:
            active_recorder.reset(token)
        function = host_function(name, in_step, list(map(recorder.type_of, examples)))
    if not (values and examples):
        raise Error(f"The CPU operator {name} must take a tensor and return one.")
    return unflatten(result_tree, map(recorder.differentiable, call_host(function, *values)))
