"""Which update operator a parameter group asks for, and with what."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT32, DType, widened
from tilegrad_compiler.core.values import OPERATORS, Value, apply, op

Settings = Mapping[str, Any]
"""A parameter group, with the keys of `torch.optim`."""

SHARED_SETTINGS = ("loss_scaling", "max_grad_norm")
SCALAR_STATE = ("step", "mu_product")
_DIVIDE_BY_A_ROOT = ("AdamUpdate", "NAdamUpdate", "RAdamUpdate", "RmsPropUpdate", "AdagradUpdate")


class UpdateRule(NamedTuple):
    """What is compiled in. The values of the hyper-parameters are not."""

    operator: str
    hyperparameters: tuple[str, ...]
    moments: tuple[str, ...]
    attributes: dict[str, bool]
    maximize: bool
    initial: Mapping[str, float] = {}
    """State that does not start at zero."""
    storage: Mapping[str, DType] = {}
    """State that is not stored in its weight's type, or in float32 if it is a scalar."""
    widens_float16: bool = False
    """Whether a float16 weight has float32 moments."""
    is_elementwise: bool = True
    """Whether each element's update leaves the weight's other elements out of account."""

    @property
    def state(self) -> tuple[str, ...]:
        return "step", *self.moments

    @property
    def stored_state(self) -> tuple[str, ...]:
        """PyTorch stores no count for SGD, whose first step is the one without a buffer."""
        return self.moments if self.operator == "SgdUpdate" else self.state

    @property
    def summary(self) -> str:
        """Such as `Sgd(momentum_buffer, nesterov)`."""
        flags = {**self.attributes, "maximize": self.maximize}
        parts = ", ".join([*self.moments, *(flag for flag, is_on in flags.items() if is_on)])
        return f"{self.operator.removesuffix('Update')}({parts})"

    def type_of(self, key: str, weight: Value) -> Value:
        if key in SCALAR_STATE:
            return Value((), self.storage.get(key, FLOAT32))
        usual = FLOAT32 if self.widens_float16 and weight.dtype == FLOAT16 else weight.dtype
        return Value(weight.shape, self.storage.get(key, usual))

    @property
    def underflows_in_float16(self) -> bool:
        """Whether a float16 weight's squared gradients are stored in float16, as by PyTorch."""
        is_chosen = self.widens_float16 or bool(self.storage.keys() - SCALAR_STATE)
        return self.operator in _DIVIDE_BY_A_ROOT and not is_chosen

    def apply(
        self,
        weight: Value,
        gradient: Value,
        settings: Sequence[Value],
        state: Sequence[Value],
        condition: Value | None = None,
    ) -> Sequence[Value]:
        """The new weight, then the new state. Nothing changes where `condition` is false."""
        old, wide = (weight, *state), widened(weight.dtype)
        keys = ("weight", *self.state)
        w, step, *moments = (
            x if k in SCALAR_STATE else x.cast(wide) for k, x in zip(keys, old, strict=True)
        )
        inputs = w, (-gradient if self.maximize else gradient).cast(wide), step, *settings, *moments
        attributes = self.attributes
        if weight.dtype == FLOAT16 and self.underflows_in_float16:
            attributes = attributes | {"in_float16": True}
        if condition is None:
            new = apply(self.operator, *inputs, **attributes)
        else:  # expanded, for a native kernel always writes
            new = OPERATORS[self.operator].expand(inputs, attributes)
        pairs = [(y.cast(x.dtype), x) for y, x in zip(new, old, strict=True)]
        return [op.Where(condition, y, x) if condition else y for y, x in pairs]

    def settings(self, group: Settings) -> list[float]:
        return list(map(float, self.given_settings(group)))

    def given_settings(self, group: Settings) -> list[Any]:
        """As the group has them."""
        betas = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        named = {"max_weight_norm": 0, **group, **betas}
        return [named[name] for name in self.hyperparameters]


class Group(NamedTuple):
    rule: UpdateRule
    parameters: Sequence[Any]


class Training(NamedTuple):
    """All of an optimizer that is compiled in."""

    groups: Sequence[Group]
    scales_loss: bool = False
    adapts_scale: bool = False
    clips: bool = False
    accumulator: DType | None = None
    is_traced: bool = False
    """Whether the update is what the optimizer's `step` does. The rules then play no part."""


def make_rule(
    operator: str, group: Settings, hyperparameters: str, moments: dict[str, Any], **attributes: Any
) -> UpdateRule:
    return UpdateRule(
        operator,
        ("lr", "weight_decay", *hyperparameters.split()),
        tuple(name for name, needed in moments.items() if needed),
        {name: bool(flag) for name, flag in attributes.items()},
        bool(group.get("maximize")),
    )


TWO_MOMENTS = {"exp_avg": True, "exp_avg_sq": True}


def _sgd(group: Settings) -> UpdateRule:
    moments = {"momentum_buffer": group["momentum"]}
    return make_rule("SgdUpdate", group, "momentum dampening", moments, nesterov=group["nesterov"])


def _adam(group: Settings) -> UpdateRule:
    """AdamW is Adam with `decoupled_weight_decay`."""
    moments = {**TWO_MOMENTS, "max_exp_avg_sq": group["amsgrad"]}
    decoupled = group["decoupled_weight_decay"]
    return make_rule("AdamUpdate", group, "beta1 beta2 eps", moments, decoupled=decoupled)


def _rms_prop(group: Settings) -> UpdateRule:
    centered = group["centered"]
    moments = {"square_avg": True, "grad_avg": centered, "momentum_buffer": group["momentum"]}
    return make_rule("RmsPropUpdate", group, "alpha eps momentum", moments, centered=centered)


def _nadam(group: Settings) -> UpdateRule:
    moments, decoupled = {"mu_product": True, **TWO_MOMENTS}, group["decoupled_weight_decay"]
    rule = make_rule(
        "NAdamUpdate", group, "beta1 beta2 eps momentum_decay", moments, decoupled=decoupled
    )
    return rule._replace(initial={"mu_product": 1})


def _radam(group: Settings) -> UpdateRule:
    decoupled = group["decoupled_weight_decay"]
    return make_rule("RAdamUpdate", group, "beta1 beta2 eps", TWO_MOMENTS, decoupled=decoupled)


def _adagrad(group: Settings) -> UpdateRule:
    rule = make_rule("AdagradUpdate", group, "lr_decay eps", {"sum": True})
    return rule._replace(initial={"sum": group["initial_accumulator_value"]})


def _adadelta(group: Settings) -> UpdateRule:
    return make_rule("AdadeltaUpdate", group, "rho eps", {"square_avg": True, "acc_delta": True})


def _adamax(group: Settings) -> UpdateRule:
    return make_rule("AdamaxUpdate", group, "beta1 beta2 eps", {"exp_avg": True, "exp_inf": True})


ALGORITHMS: dict[str, Callable[[Settings], UpdateRule]] = {
    "SGD": _sgd,
    "Adam": _adam,
    "AdamW": _adam,
    "RMSprop": _rms_prop,
    "Adagrad": _adagrad,
    "Adadelta": _adadelta,
    "Adamax": _adamax,
    "NAdam": _nadam,
    "RAdam": _radam,
}
