"""PyTorch as a front end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import BoundArguments
from typing import Any

import torch

from tilegrad.frontends import gpus
from tilegrad.frontends.interface import Frontend, needless_backward
from tilegrad.frontends.pytorch_chance import LOSSES, without_chance
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.pytorch import devices, private, types
from tilegrad_compiler.capture.pytorch.host_layers import record_layer_on_host
from tilegrad_compiler.capture.pytorch.layers import initialize_lazy_layers
from tilegrad_compiler.capture.pytorch.recorder import TorchRecorder
from tilegrad_compiler.capture.pytorch.saved_tensors import saving_hooks_in_force
from tilegrad_compiler.capture.recorder import Probe
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.loss import note_loss
from tilegrad_compiler.training.optimizers import ALGORITHMS, SCALAR_STATE, Settings, UpdateRule

_IN_NUMPY = frozenset(types.TORCH_TYPES.values()) - {torch.bfloat16}


class Loss(torch.Tensor):
    """A plain tensor in every way but `backward`."""

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    def backward(self, *_: Any, **__: Any) -> None:
        raise needless_backward()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __format__(self, specification: str) -> str:
        return format(self.detach(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class PyTorch(Frontend):
    library = torch
    mark_written = staticmethod(private.bump_versions)
    marks_of_a_step = private.MARKS_OF_A_STEP

    def recorder(self) -> TorchRecorder:
        return TorchRecorder(dict.fromkeys(LOSSES, note_loss))

    def prepare(self, model: torch.nn.Module, call: BoundArguments) -> None:
        self.check_module(model)
        initialize_lazy_layers(model, call)

    def check_module(self, module: torch.nn.Module) -> None:
        if any(isinstance(x, torch.nn.parallel.DistributedDataParallel) for x in module.modules()):
            raise Error(
                "DistributedDataParallel cannot be compiled, and is not needed: a trainingModel "
                "averages the gradients of all processes itself. Pass its `.module`. To keep "
                'your own loop, use torch.compile(model, backend="tilegrad").',
                current_origin({}).source,
            )

    def to_numpy(self, tensor: torch.Tensor) -> NDArray:
        if (device := devices.device_of(tensor)) == devices.HOST:
            if tensor.dtype in _IN_NUMPY:
                return tensor.numpy(force=tensor.requires_grad or tensor.is_neg())
            return types.to_numpy(tensor)
        if device.type != "cuda":
            raise Error(f"A tensor is on the device {device}. Move it with .cpu() or .cuda().")
        return gpus.GpuArray(torch.view_as_real(tensor) if tensor.is_complex() else tensor)  # type: ignore[return-value]

    def from_numpy(self, array: NDArray) -> torch.Tensor:
        if type(array) is gpus.GpuArray:  # type: ignore[comparison-overlap]
            return array.tensor.detach()
        return torch.from_numpy(array) if array.dtype is FLOAT32 else types.from_numpy(array)

    def loss_from_numpy(self, array: NDArray) -> torch.Tensor:
        tensor = self.from_numpy(array)
        tensor.__class__ = Loss
        return tensor

    def gpu(self, device: Any) -> gpus.Gpu:
        return gpus.gpu_for(device)

    def gpu_probe(self) -> Probe:
        return Probe("whether TF32 is allowed", "", gpus.allows_tf32)

    def entropy(self) -> bytes:
        return torch.get_rng_state().numpy().tobytes()

    def threads(self) -> int:
        return torch.get_num_threads()

    def modes(self) -> object:
        autocast = private.is_any_autocast_enabled() and [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
        ]
        gradients = torch.is_grad_enabled(), saving_hooks_in_force()
        return autocast, torch.get_default_dtype(), gradients, private.has_fast_path()

    @contextmanager
    def outside_trace(self) -> Iterator[None]:
        with private.without_function_modes(), private.without_dispatch_modes():
            yield

    def without_chance(self, model: Any, draws: list[Any]) -> AbstractContextManager[None]:
        return without_chance(draws)

    def call_on_host(self, recorder: Any, name: str, layer: Any, args: Any, kwargs: Any) -> Any:
        return record_layer_on_host(recorder, name, layer, args, kwargs)

    def update_rule(self, optimizer: Any, algorithm: str, group: Settings) -> UpdateRule:
        if (key := "initial_accumulator_value") in optimizer.defaults:  # a group's own is ignored
            group = {**group, key: optimizer.defaults[key]}
        rule = ALGORITHMS[algorithm](group)
        if torch.get_default_dtype() != torch.float64 or group.get("fused") or algorithm == "SGD":
            return rule
        return rule._replace(storage=dict.fromkeys(SCALAR_STATE, FLOAT64))

    def step_hooks(self, optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
        return private.step_hooks(optimizer)
