"""The optimizers whose steps the compiler's update operators take."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.context import enable_grad
from tilegrad.eager._core.tensor import over
from tilegrad.eager.optim._optimizer import Optimizer
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.errors import InvalidValueError
from tilegrad_compiler.training.moments import Moments
from tilegrad_compiler.training.optimizers import ALGORITHMS, Settings, UpdateRule


def rule_of(algorithm: str, group: Settings) -> UpdateRule:
    """Unlike PyTorch's, these keep squares in float32, for small ones are zero in float16."""
    rule = ALGORITHMS[algorithm](group)
    return rule._replace(widens_float16=rule.underflows_in_float16)


class _RuleOptimizer(Optimizer):
    _algorithm: ClassVar[str]

    def __init__(self, given: dict[str, Any]) -> None:
        """`given` are the arguments of a subclass's constructor."""
        defaults = {k: x for k, x in given.items() if k not in ("self", "params", "__class__")}
        for name, value in defaults.items():
            in_range = all(0 <= beta < 1 for beta in value) if name == "betas" else value >= 0
            if not in_range:
                raise InvalidValueError(f"Invalid {name} value: {value}")
        super().__init__(given["params"], defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. Returns the loss that `closure` gives."""
        with enable_grad():
            loss = closure() if closure else None
        if (recorder := active_recorder.get()) and recorder.update_by_formula(self):
            return loss
        moments = Moments(self.state, mode().elements, over)
        for group in self.param_groups:
            rule = rule_of(self._algorithm, group)
            for weight in group["params"]:
                if weight.grad is not None:
                    moments.update(weight, Array(moments.to_numpy(weight.grad)), rule, group)
        return loss


class SGD(_RuleOptimizer):
    """Gradient descent, with optional momentum."""

    _algorithm = "SGD"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise InvalidValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(locals())


class Adam(_RuleOptimizer):
    """Steps by the gradient's running mean, over the root of its running mean square."""

    _algorithm = "Adam"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(locals())


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the weights, and stays out of the moments."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *settings, maximize=maximize, decoupled_weight_decay=True)


class RMSprop(_RuleOptimizer):
    """Divides the gradient by the root of its running mean square."""

    _algorithm = "RMSprop"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(locals())
