"""The recorder for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tilegrad_compiler.capture.patches import patched
from tilegrad_compiler.capture.pytorch import (
    checkpoints,
    fast_path,
    packed,
    private,
    quantizers,
    unseen,
)
from tilegrad_compiler.capture.pytorch.calls import CallMode
from tilegrad_compiler.capture.pytorch.custom_gradients import CustomFunctions, refuse_unrecorded
from tilegrad_compiler.capture.pytorch.layers import traceable_layers
from tilegrad_compiler.capture.pytorch.lowering import LoweringMode
from tilegrad_compiler.capture.pytorch.raw_data import refuse_changes_to_saved
from tilegrad_compiler.capture.pytorch.saved_tensors import checking_saving_hooks
from tilegrad_compiler.capture.pytorch.scripts import running_scripts
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.core.values import Value

_PATCHES = [
    patch
    for module in (unseen, checkpoints, fast_path, quantizers, packed)
    for patch in module.PATCHES
]


class TorchRecorder(StandIns):
    """`listeners` are shown the results of functions in `torch.nn.functional`."""

    def __init__(self, listeners: Mapping[Any, Callable[[torch.Tensor], object]]) -> None:
        super().__init__()
        self.lowering = LoweringMode(self)
        self.calls = CallMode(self.lowering, listeners)
        self.functions = CustomFunctions(self)

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(traceable_layers())
            stack.enter_context(private.FakeTensorMode(allow_fallback_kernels=False))
            stack.enter_context(private.without_fake_tensor_log())
            stack.enter_context(self.devices.answering())
            stack.enter_context(self.lowering)
            stack.enter_context(self.calls)
            stack.enter_context(self.functions.intercepting())
            stack.enter_context(patched(self, _PATCHES))
            stack.enter_context(checking_saving_hooks(self))
            stack.enter_context(running_scripts(self))
            stack.enter_context(self.chance.following())
            yield

    def gradients(
        self,
        seeds: Sequence[tuple[Value, Value]],
        wrt: Sequence[Value],
        differentiable: bool = False,
    ) -> dict[Value, Value]:
        if self.gradient_fault:
            raise self.gradient_fault
        outer, self.run_in_this_pass = self.run_in_this_pass, set()
        try:
            return super().gradients(seeds, wrt, differentiable)
        finally:
            self.run_in_this_pass = outer

    def check_gradient_paths(self, root: Value) -> None:
        known = self._aliases.values()
        with self.paused():
            for shared in self.shared_arrays:
                self.follow_arrays(shared)
            refuse_unrecorded((fake for fake, _ in known), self.functions.contexts)
            if self.data_uses:
                nodes = [fake.grad_fn for fake, alias in known if alias.value is root]
                refuse_changes_to_saved(self.data_uses, nodes)
