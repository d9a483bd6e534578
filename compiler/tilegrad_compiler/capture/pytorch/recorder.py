"""The recorder for PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.calls import CallMode
from tilegrad_compiler.capture.pytorch.custom_gradients import CustomFunctions, refuse_unrecorded
from tilegrad_compiler.capture.pytorch.layers import traceable_layers
from tilegrad_compiler.capture.pytorch.lowering import LoweringMode
from tilegrad_compiler.capture.pytorch.raw_data import refuse_changes_to_saved
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.unseen import replacing_unseen_calls
from tilegrad_compiler.core.values import Value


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
            stack.enter_context(self.lowering)
            stack.enter_context(self.calls)
            stack.enter_context(private.wrapping_functions(self.functions.apply))
            stack.enter_context(replacing_unseen_calls(self))
            yield
        if any(now.tobytes() != first.tobytes() for now, first in self.numpy_copies):
            warnings.warn(
                "forward writes to a numpy array that shares its memory with a tensor, and the "
                "traced tensor does not change with it. Convert after the last write, or copy.",
                stacklevel=2,
            )

    def check_gradient_paths(self, root: Value) -> None:
        known = self._aliases.values()
        with self.paused():
            refuse_unrecorded((fake for fake, _ in known), self.functions.contexts)
            if self.data_uses:
                nodes = [fake.grad_fn for fake, alias in known if alias.value is root]
                refuse_changes_to_saved(self.data_uses, nodes)
