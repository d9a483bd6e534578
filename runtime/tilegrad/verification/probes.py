"""Hooks that note what passes through a model, in eager code and in a compiled step alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.core.dtypes import NDArray


class Probes:
    """Each hook copies into a tensor of the host, which a compiled step treats as its state."""

    def __init__(self, model: Any, frontend: Frontend) -> None:
        self._frontend = frontend
        self._calls: Counter[str] = Counter()
        self.seen: dict[str, Tensor] = {}
        """By description, in the order of computing."""
        self.inner: set[str] = set()
        """Those that are neither the model's results nor its weights' gradients."""
        self.guide: Mapping[str, NDArray] = {}
        """Outputs whose elements an eager run takes over, without autograd's knowledge."""
        model.register_forward_pre_hook(lambda *_: self._calls.clear())  # it may be traced again
        for path, module in model.named_modules():
            name = f"{path or 'the model'} ({type(module).__name__})"
            module.register_forward_hook(partial(self._after_layer, name, bool(path)))
        for path, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(self._note, gradient_of(path)))

    def _after_layer(
        self, name: str, is_inner: bool, module: Any, inputs: Any, result: Any
    ) -> None:
        tensors: list[Tensor] = []
        flatten(result, self._frontend.library.Tensor, tensors)
        for tensor in tensors:
            self._calls[name] += 1
            what = "the output" if self._calls[name] == 1 else f"output {self._calls[name]}"
            output, gradient = f"{what} of {name}", f"the gradient at {what} of {name}"
            self.inner.update([gradient, output] if is_inner else [gradient])
            if (given := self.guide.get(output)) is not None and given.shape == tensor.shape:
                self._frontend.to_numpy(tensor)[...] = given
            self._note(output, tensor)
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.register_hook(partial(self._note, gradient))

    def _note(self, what: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.seen[what] = self._frontend.host_copy(tensor)


def gradient_of(parameter: str) -> str:
    """The description of a weight's gradient."""
    return f"the gradient of {parameter}"


def is_gradient(what: str) -> bool:
    """Whether a description is of any gradient."""
    return what.startswith("the gradient")
