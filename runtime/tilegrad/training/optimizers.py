"""Reads the user's optimizer: its groups, its hyper-parameters and its state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import unwrap
from typing import Any

from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.native import _native
from tilegrad.training import refusals
from tilegrad_compiler.core.dtypes import DType
from tilegrad_compiler.errors import UsageError
from tilegrad_compiler.training.moments import Moments
from tilegrad_compiler.training.optimizers import ALGORITHMS, Group, Settings, Training, UpdateRule

_NO_FORMULA = UpdateRule("TracedUpdate", (), (), {}, False)


class OptimizerLink:
    shared_settings: Sequence[str] = ()
    """Those that are attributes of the optimizer, outside its groups."""

    def __init__(self, optimizer: Any, frontend: Frontend, algorithm: str) -> None:
        """Without an `algorithm`, only its own code says what it does."""
        self.optimizer, self.frontend, self.algorithm = optimizer, frontend, algorithm
        self.groups()  # which refuses settings that have no formula

    @property
    def is_traced(self) -> bool:
        """Whether `step` has to be called, since a formula does not say all that it does."""
        return not self.is_plain or any(self.frontend.step_hooks(self.optimizer))

    @property
    def is_plain(self) -> bool:
        """Whether a formula says all that it does between its hooks."""
        return bool(self.algorithm) and not refusals.is_wrapped(self.optimizer)

    def rule_of(self, group: Settings) -> UpdateRule:
        return self.formula(group) if self.algorithm else _NO_FORMULA

    def formula(self, group: Settings) -> UpdateRule:
        return self.frontend.update_rule(self.optimizer, self.algorithm, group)

    def accumulator(self) -> DType | None:
        """The type that gradients are added up in, if not the usual one."""
        return None

    def tell_names(self, names: Mapping[int, str]) -> None:
        """The parameters' names, by identity."""

    @property
    def moments(self) -> Moments:
        return Moments(self.optimizer.state, self.frontend.to_numpy, self.frontend.from_numpy)

    def groups(self) -> list[Group]:
        return [Group(self.rule_of(g), g["params"]) for g in self.optimizer.param_groups]

    def weights(self) -> Iterator[tuple[Tensor, UpdateRule]]:
        return ((weight, rule) for rule, weights in self.groups() for weight in weights)

    def settings(self) -> dict[str, float]:
        """The hyper-parameters, by the names of their inputs."""
        found = {f"optimizer.{key}": number for key, number in self._shared().items()}
        for i, group in enumerate(self.optimizer.param_groups):
            rule = self.rule_of(group)
            pairs = zip(rule.hyperparameters, rule.settings(group), strict=True)
            found |= {f"optimizer.{i}.{key}": number for key, number in pairs}
        return found

    def training(self, adapts_scale: bool = False) -> Training:
        groups, (scale, limit) = self.groups(), self._shared().values()
        for group, settings in zip(groups, self.optimizer.param_groups, strict=True):
            refusals.check_weights(self.optimizer, group, settings, self.frontend.library)
        scales, clips = scale != 1 or adapts_scale, math.isfinite(limit)
        if (is_traced := self.is_traced) and adapts_scale:
            raise UsageError(
                "Automatic loss scaling skips updates, which it cannot do with the Python code of "
                f"this {type(self.optimizer).__name__}. Use one of tilegrad.optim, without hooks."
            )
        return Training(groups, scales, adapts_scale, clips, self.accumulator(), is_traced)

    def watch(self, *others: dict[str, Any]) -> Callable[[], bool]:
        """A test that `step`, the groups, the settings and these dicts are untouched."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        values = [value for group in groups for key, value in group.items() if key != "params"]
        values += [getattr(optimizer, key) for key in self.shared_settings]
        lists = [x for group in groups for x in group.values() if isinstance(x, list)]
        hooks = self.frontend.step_hooks(optimizer)
        containers = [vars(optimizer), groups, *groups, *lists, *hooks, *others]
        can_watch = _is_plain(values) and all(isinstance(x, (list, dict)) for x in containers)
        if not can_watch:
            return lambda: False
        is_untouched, step = _native.watch(containers), type(optimizer).step
        return lambda: is_untouched() and type(optimizer).step is step

    def take_over(self, earlier: OptimizerLink) -> None:
        """State carries over to an optimizer of the same kind that has none of its own."""
        ours, theirs = (
            {rule.operator for rule, _ in x.groups()} if x.algorithm else type(x.optimizer)
            for x in (self, earlier)
        )
        state, old = self.optimizer.state, earlier.optimizer.state
        # Adagrad has state from the start.
        if ours == theirs and not any(map(_has_begun, state.values())):
            state.update(
                {weight: dict(old[weight]) for weight, _ in self.weights() if weight in old}
            )

    def _shared(self) -> dict[str, float]:
        given = {key: float(getattr(self.optimizer, key)) for key in self.shared_settings}
        return {"loss_scaling": 1.0, "max_grad_norm": math.inf} | given


LINKS: dict[type, type[OptimizerLink]] = {}
"""For the base classes of optimizers that have formulas of their own."""


def link_to(optimizer: Any, frontend: Frontend, inherited: bool = False) -> OptimizerLink:
    """With `inherited`, it is for the formula that a subclass's own `step` may go on to."""
    refusals.check_step(optimizer)
    is_overridden = False
    for kind in type(optimizer).__mro__:
        name = kind.__name__
        if kind in LINKS or (
            name in ALGORITHMS and kind is getattr(frontend.library.optim, name, None)
        ):
            algorithm = "" if is_overridden and not inherited else name
            return LINKS.get(kind, OptimizerLink)(optimizer, frontend, algorithm)
        is_overridden |= "step" in vars(kind) and not _only_wraps(kind)
    return OptimizerLink(optimizer, frontend, "")


def _has_begun(state: Any) -> bool:
    return not isinstance(state, dict) or bool(state.get("step", bool(state)))


def _only_wraps(kind: Any) -> bool:
    """PyTorch gives each class a profiling wrapper around the `step` that it inherits."""
    return unwrap(kind.step) is unwrap(getattr(kind.__mro__[1], "step", object))


def _is_plain(value: Any) -> bool:
    """A learning rate that is a tensor can change without being assigned."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str))
