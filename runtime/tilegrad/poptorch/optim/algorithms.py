"""The five optimizers. An argument that is None has PopTorch's default."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch

from tilegrad.poptorch.optim.base import Optimizer
from tilegrad_compiler.errors import InvalidValueError
from tilegrad_compiler.training.optimizers import (
    ALGORITHMS,
    TWO_MOMENTS,
    Settings,
    UpdateRule,
    make_rule,
)

Number = float | None
Flag = bool | None
Type = torch.dtype | None
Betas = tuple[float, float] | None

_SCALING = {"loss_scaling": 1.0, "accum_type": torch.float32}
_MOMENT_TYPES = dict.fromkeys(
    ("first_order_momentum_accum_type", "second_order_momentum_accum_type"), torch.float32
)
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "maximize": False}
_ADAM_PREFIXES = {"exp_avg": "Accl1___", "exp_avg_sq": "Accl2___", "step": "Step___"}


class SGD(Optimizer, torch.optim.SGD):
    """Unlike PyTorch's, it dampens the first step too, and does so even without momentum."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "lr": None,
        "momentum": 0,
        "dampening": 0,
        "weight_decay": 0,
        "nesterov": False,
        "maximize": False,
    }
    _SHARED: ClassVar[dict[str, Any]] = {
        **_SCALING,
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }
    _PREFIXES: ClassVar[dict[str, Any]] = {"momentum_buffer": "Accl___"}
    use_combined_accum: bool
    velocity_accum_type: torch.dtype

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: Number = None,
        dampening: Number = None,
        weight_decay: Number = None,
        nesterov: Flag = None,
        maximize: Flag = None,
        foreach: Flag = None,
        differentiable: Flag = None,
        loss_scaling: Number = None,
        velocity_scaling: Number = None,
        use_combined_accum: Flag = None,
        accum_type: Type = None,
        velocity_accum_type: Type = None,
        max_grad_norm: Number = None,
    ) -> None:
        self._set_up(params, locals(), velocity_scaling=1.0)

    def _update_rule(self, group: Settings) -> UpdateRule:
        rule = ALGORITHMS["SGD"]({**group, "momentum": group["momentum"] or group["dampening"]})
        kind = self.accum_type if self.use_combined_accum else self.velocity_accum_type
        return self._stored(rule._replace(initial={"step": 1}), {"momentum_buffer": kind})

    def _scale_of(self, key: str, group: Settings) -> float:
        return float(group["velocity_scaling"] if self.use_combined_accum else self.loss_scaling)


class _TwoMoments(Optimizer):
    _PREFIXES: ClassVar[dict[str, Any]] = _ADAM_PREFIXES
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype

    def _with_moment_types(self, rule: UpdateRule) -> UpdateRule:
        first, second = self.first_order_momentum_accum_type, self.second_order_momentum_accum_type
        return self._stored(rule, {k: second if "sq" in k else first for k in rule.moments})


def _lamb_rule(group: Settings, corrected: bool) -> UpdateRule:
    settings = "beta1 beta2 eps max_weight_norm"
    rule = make_rule("LambUpdate", group, settings, TWO_MOMENTS, corrected=corrected)
    return rule._replace(is_elementwise=False)


class Adam(_TwoMoments, torch.optim.Adam):
    """PyTorch's formula."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {**_ADAM, "weight_decay": 0}
    _SHARED: ClassVar[dict[str, Any]] = {**_SCALING, **_MOMENT_TYPES, "max_grad_norm": math.inf}

    def __init__(
        self,
        params: Any,
        lr: Number = None,
        betas: Betas = None,
        eps: Number = None,
        weight_decay: Number = None,
        amsgrad: Flag = None,
        foreach: Flag = None,
        maximize: Flag = None,
        capturable: Flag = None,
        differentiable: Flag = None,
        fused: Flag = None,
        loss_scaling: Number = None,
        accum_type: Type = None,
        first_order_momentum_accum_type: Type = None,
        second_order_momentum_accum_type: Type = None,
        max_grad_norm: Number = None,
    ) -> None:
        self._set_up(params, locals())

    def _update_rule(self, group: Settings) -> UpdateRule:
        return self._with_moment_types(ALGORITHMS["Adam"](group))


class AdamW(_TwoMoments, torch.optim.AdamW):
    """PyTorch's formula, from which `bias_correction=False` drops both divisors."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {**_ADAM, "weight_decay": 0.01}
    _SHARED: ClassVar[dict[str, Any]] = {**Adam._SHARED, "bias_correction": True}
    bias_correction: bool

    def __init__(
        self,
        params: Any,
        lr: Number = None,
        betas: Betas = None,
        eps: Number = None,
        weight_decay: Number = None,
        amsgrad: Flag = None,
        maximize: Flag = None,
        foreach: Flag = None,
        capturable: Flag = None,
        differentiable: Flag = None,
        fused: Flag = None,
        loss_scaling: Number = None,
        bias_correction: Flag = None,
        accum_type: Type = None,
        first_order_momentum_accum_type: Type = None,
        second_order_momentum_accum_type: Type = None,
        max_grad_norm: Number = None,
    ) -> None:
        self._set_up(params, locals())

    def _update_rule(self, group: Settings) -> UpdateRule:
        if self.bias_correction:
            return self._with_moment_types(ALGORITHMS["AdamW"](group))
        if group["amsgrad"]:
            raise InvalidValueError("Without bias correction, only non-amsgrad AdamW is supported.")
        return self._with_moment_types(_lamb_rule(group, corrected=False))


class LAMB(_TwoMoments):
    """AdamW's step, scaled for each tensor by the ratio of its norm to the step's (You et al.)."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {}
    _SHARED: ClassVar[dict[str, Any]] = {
        **_SCALING,
        **_MOMENT_TYPES,
        "bias_correction": True,
        "max_grad_norm": math.inf,
    }
    bias_correction: bool

    def __init__(
        self,
        params: Any,
        lr: Number = None,
        betas: Betas = None,
        eps: Number = None,
        weight_decay: Number = None,
        bias_correction: Flag = None,
        loss_scaling: Number = None,
        max_weight_norm: Number = None,
        accum_type: Type = None,
        first_order_momentum_accum_type: Type = None,
        second_order_momentum_accum_type: Type = None,
    ) -> None:
        self._set_up(
            params,
            locals(),
            lr=1e-3,
            betas=(0.9, 0.999),
            eps=1e-8,
            weight_decay=0.01,
            max_weight_norm=65500.0,
        )

    def _update_rule(self, group: Settings) -> UpdateRule:
        return self._with_moment_types(_lamb_rule(group, self.bias_correction))


class RMSprop(_TwoMoments, torch.optim.RMSprop):
    """PyTorch's formula, or with `use_tf_variant` TensorFlow's."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "lr": 0.01,
        "alpha": 0.99,
        "eps": 1e-8,
        "weight_decay": 0,
        "momentum": 0,
        "centered": False,
        "maximize": False,
    }
    _SHARED: ClassVar[dict[str, Any]] = {**_SCALING, **_MOMENT_TYPES, "use_tf_variant": False}
    _PREFIXES: ClassVar[dict[str, Any]] = {
        "square_avg": "Accl1___",
        "grad_avg": "Accl2___",
        "momentum_buffer": "Accl3___",
    }
    use_tf_variant: bool

    def __init__(
        self,
        params: Any,
        lr: Number = None,
        alpha: Number = None,
        eps: Number = None,
        weight_decay: Number = None,
        momentum: Number = None,
        centered: Flag = None,
        foreach: Flag = None,
        maximize: Flag = None,
        differentiable: Flag = None,
        loss_scaling: Number = None,
        accum_type: Type = None,
        first_order_momentum_accum_type: Type = None,
        second_order_momentum_accum_type: Type = None,
        use_tf_variant: bool = False,
    ) -> None:
        self._set_up(params, locals())

    def _update_rule(self, group: Settings) -> UpdateRule:
        rule = ALGORITHMS["RMSprop"](group)
        if self.use_tf_variant:
            rule = rule._replace(operator="TensorFlowRmsPropUpdate", initial={"square_avg": 1})
        return self._with_moment_types(rule)
