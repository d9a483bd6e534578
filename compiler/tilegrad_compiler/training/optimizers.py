"""Which update operator a parameter group asks for, and with what."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilegrad_compiler.core.values import OPERATORS, Value, apply, in_full_precision, op

Settings = Mapping[str, Any]
"""A parameter group, with the keys of `torch.optim`."""


class UpdateRule(NamedTuple):
    """What is compiled in. The values of the hyper-parameters are not."""

    operator: str
    hyperparameters: tuple[str, ...]
    moments: tuple[str, ...]
    attributes: dict[str, bool]
    maximize: bool

    @property
    def state(self) -> tuple[str, ...]:
        return "step", *self.moments

    def apply(
        self,
        weight: Value,
        gradient: Value,
        settings: Sequence[Value],
        state: Sequence[Value],
        condition: Value | None = None,
    ) -> Sequence[Value]:
        """The new weight, then the new state. Nothing changes where `condition` is false."""
        step, *moments = state
        inputs = weight, -gradient if self.maximize else gradient, step, *settings, *moments
        if condition is None:
            return apply(self.operator, *inputs, **self.attributes)
        operator = OPERATORS[self.operator]  # expanded, for the native kernel always writes
        new = in_full_precision(operator, inputs, self.attributes, operator.expand)
        return [op.Where(condition, *pair) for pair in zip(new, (weight, *state), strict=True)]

    def settings(self, group: Settings) -> list[float]:
        named = {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))}
        return [float(named[name]) for name in self.hyperparameters]


class Group(NamedTuple):
    rule: UpdateRule
    parameters: Sequence[Any]


def _rule(
    operator: str, group: Settings, hyperparameters: str, moments: dict[str, Any], **attributes: Any
) -> UpdateRule:
    return UpdateRule(
        operator,
        ("lr", "weight_decay", *hyperparameters.split()),
        tuple(name for name, needed in moments.items() if needed),
        {name: bool(flag) for name, flag in attributes.items()},
        bool(group.get("maximize")),
    )


def _sgd(group: Settings) -> UpdateRule:
    moments = {"momentum_buffer": group["momentum"]}
    return _rule("SgdUpdate", group, "momentum dampening", moments, nesterov=group["nesterov"])


def _adam(group: Settings) -> UpdateRule:
    """AdamW is Adam with `decoupled_weight_decay`."""
    moments = {"exp_avg": True, "exp_avg_sq": True, "max_exp_avg_sq": group["amsgrad"]}
    decoupled = group["decoupled_weight_decay"]
    return _rule("AdamUpdate", group, "beta1 beta2 eps", moments, decoupled=decoupled)


def _rms_prop(group: Settings) -> UpdateRule:
    centered = group["centered"]
    moments = {"square_avg": True, "grad_avg": centered, "momentum_buffer": group["momentum"]}
    return _rule("RmsPropUpdate", group, "alpha eps momentum", moments, centered=centered)


ALGORITHMS: dict[str, Callable[[Settings], UpdateRule]] = {
    "SGD": _sgd,
    "Adam": _adam,
    "AdamW": _adam,
    "RMSprop": _rms_prop,
}
