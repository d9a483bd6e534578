"""Layers without weights. Each keeps the options of one function of `nn.functional`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops import shaping
from tilegrad.eager.nn import functional as F
from tilegrad.eager.nn._module import Module
from tilegrad_compiler.errors import InvalidTypeError

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Flatten",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "NLLLoss",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "Threshold",
    "Unflatten",
    "Upsample",
]


class _Stateless(Module):
    """The function's parameters after its operands are the constructor's, and become attributes."""

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[inspect.Signature]
    _follows_mode: ClassVar[bool]
    _operands = 1

    def __init_subclass__(cls, of: Any = None, order: str = "", **defaults: Any) -> None:
        """`order` lists the options where the class has another order than its function."""
        if of is None:
            return
        parameters = dict(list(inspect.signature(of).parameters.items())[cls._operands :])
        cls._function, cls._follows_mode = staticmethod(of), bool(parameters.pop("training", None))
        cls.__doc__ = f"`{of.__name__}` as a layer. {of.__doc__}"
        options = [parameters[name] for name in order.split() or parameters]
        options = [p.replace(default=defaults.get(p.name, p.default)) for p in options]
        cls.__signature__ = cls._options = inspect.Signature(options)  # type: ignore[attr-defined]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        try:
            bound = self._options.bind(*args, **kwargs)
        except TypeError as error:
            options = ", ".join(self._options.parameters)
            raise InvalidTypeError(f"{type(self).__name__}({options}): {error}.") from None
        bound.apply_defaults()
        if bound.arguments.get("stride", 1) is None:
            bound.arguments["stride"] = bound.arguments["kernel_size"]
        for name, value in bound.arguments.items():
            if name.endswith("weight"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, input: Tensor) -> Any:
        return self._apply_to(input)

    def _apply_to(self, *operands: Tensor) -> Any:
        options = {name: getattr(self, name) for name in self._options.parameters}
        mode = {"training": self.training} if self._follows_mode else {}
        return type(self)._function(*operands, **options, **mode)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r}"
            for name, parameter in self._options.parameters.items()
            if not name.endswith("weight") and getattr(self, name) != parameter.default
        )


class _Loss(_Stateless):
    _operands = 2

    def forward(self, input: Tensor, target: Tensor) -> Any:  # type: ignore[override]
        return self._apply_to(input, target)


class Identity(Module):
    """Returns its input. The constructor ignores all arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Unflatten(Module):
    """Splits one dimension into several."""

    def __init__(self, dim: int, unflattened_size: tuple[int, ...]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


# fmt: off
class Flatten(_Stateless, of=shaping.flatten, start_dim=1): ...
class Upsample(_Stateless, of=F.interpolate): ...

class ReLU(_Stateless, of=F.relu): ...
class ReLU6(_Stateless, of=F.relu6): ...
class LeakyReLU(_Stateless, of=F.leaky_relu): ...
class ELU(_Stateless, of=F.elu): ...
class SELU(_Stateless, of=F.selu): ...
class CELU(_Stateless, of=F.celu): ...
class GELU(_Stateless, of=F.gelu): ...
class SiLU(_Stateless, of=F.silu): ...
class Mish(_Stateless, of=F.mish): ...
class Sigmoid(_Stateless, of=F.sigmoid): ...
class LogSigmoid(_Stateless, of=F.logsigmoid): ...
class Tanh(_Stateless, of=F.tanh): ...
class Hardtanh(_Stateless, of=F.hardtanh): ...
class Hardsigmoid(_Stateless, of=F.hardsigmoid): ...
class Hardswish(_Stateless, of=F.hardswish): ...
class Softplus(_Stateless, of=F.softplus): ...
class Threshold(_Stateless, of=F.threshold): ...
class GLU(_Stateless, of=F.glu): ...
class Softmax(_Stateless, of=F.softmax, order="dim"): ...
class LogSoftmax(_Stateless, of=F.log_softmax, order="dim"): ...

class Dropout(_Stateless, of=F.dropout): ...
class Dropout1d(_Stateless, of=F.dropout1d): ...
class Dropout2d(_Stateless, of=F.dropout2d): ...
class Dropout3d(_Stateless, of=F.dropout3d): ...

_MAX_POOL = "kernel_size stride padding dilation return_indices ceil_mode"
class MaxPool1d(_Stateless, of=F.max_pool1d, order=_MAX_POOL): ...
class MaxPool2d(_Stateless, of=F.max_pool2d, order=_MAX_POOL): ...
class MaxPool3d(_Stateless, of=F.max_pool3d, order=_MAX_POOL): ...
class AvgPool1d(_Stateless, of=F.avg_pool1d): ...
class AvgPool2d(_Stateless, of=F.avg_pool2d): ...
class AvgPool3d(_Stateless, of=F.avg_pool3d): ...
class AdaptiveAvgPool1d(_Stateless, of=F.adaptive_avg_pool1d): ...
class AdaptiveAvgPool2d(_Stateless, of=F.adaptive_avg_pool2d): ...
class AdaptiveAvgPool3d(_Stateless, of=F.adaptive_avg_pool3d): ...
class AdaptiveMaxPool2d(_Stateless, of=F.adaptive_max_pool2d): ...

class MSELoss(_Loss, of=F.mse_loss): ...
class L1Loss(_Loss, of=F.l1_loss): ...
class SmoothL1Loss(_Loss, of=F.smooth_l1_loss): ...
class HuberLoss(_Loss, of=F.huber_loss): ...
class BCELoss(_Loss, of=F.binary_cross_entropy): ...
class BCEWithLogitsLoss(_Loss, of=F.binary_cross_entropy_with_logits): ...
class NLLLoss(_Loss, of=F.nll_loss): ...
class CrossEntropyLoss(_Loss, of=F.cross_entropy): ...
class KLDivLoss(_Loss, of=F.kl_div): ...
# fmt: on
