"""Follows the user's optimizer: its groups, its hyper-parameters and its state."""

from __future__ import annotations

import math
from collections.abc import Callable
from inspect import unwrap
from typing import Any

import numpy as np

from tilegrad._native import watch
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.settings.base import half_or_single
from tilegrad_compiler.core.dtypes import FLOAT16, NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.training.optimizers import ALGORITHMS, Group, Settings, Training, UpdateRule

_MOST_SETTINGS = 8


class OptimizerLink:
    def __init__(self, optimizer: Any, frontend: Frontend) -> None:
        self._frontend = frontend
        self.settings: dict[int | None, NDArray] = {None: np.zeros(_MOST_SETTINGS)}
        """The shared hyper-parameters and each group's, in arrays that programs are bound to."""
        self.rules: list[UpdateRule] = []
        self._watch: Callable[[], bool] | None = None
        self._names: dict[int, str] | None = None
        self.optimizer: Any = None
        self.follow(optimizer)

    def follow(self, optimizer: Any) -> None:
        """State carries over to a new optimizer of the same kind that has none of its own."""
        algorithm = self._algorithm_of(optimizer)
        kinds = {algorithm(group).operator for group in optimizer.param_groups}
        if kinds == {rule.operator for rule in self.rules} and not _has_stepped(optimizer):
            members = {id(p) for group in optimizer.param_groups for p in group["params"]}
            old = self.optimizer.state
            optimizer.state.update({p: dict(old[p]) for p in old if id(p) in members})
        self.optimizer, self._algorithm, self._watch = optimizer, algorithm, None
        # PopTorch's optimizers have settings outside their groups.
        self._shared = (
            getattr(optimizer, "_SHARED", ()) if hasattr(optimizer, "_update_rule") else ()
        )
        self._tell_names()
        self.refresh()

    def refresh(self) -> None:
        """Reads the hyper-parameters again, if any of them may have changed."""
        if self._watch and self._watch():
            return
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        if any(hooks := self._frontend.step_hooks(optimizer)):
            raise Error("An optimizer's step hooks cannot be compiled. Run that code in your loop.")
        self.rules = [self._algorithm(group) for group in groups]
        for number, (rule, group) in enumerate(zip(self.rules, groups, strict=True)):
            numbers = rule.settings(group)
            self.settings.setdefault(number, np.zeros(_MOST_SETTINGS))[: len(numbers)] = numbers
        scale, limit, accumulator = 1.0, math.inf, None
        if self._shared:
            scale, limit = float(optimizer.loss_scaling), float(optimizer.max_grad_norm)
            accumulator = (
                FLOAT16 if half_or_single(optimizer.accum_type, UsageError) == FLOAT16 else None
            )
        self.settings[None][:2] = scale, limit
        self._whole = Training((), scale != 1, False, math.isfinite(limit), accumulator)
        self._conditions = (
            self.rules,
            self._whole,
            [list(map(id, group)) for group in self.members()],
        )
        values = [value for group in groups for key, value in group.items() if key != "params"]
        values += [optimizer.loss_scaling, optimizer.max_grad_norm] if self._shared else []
        lists = [value for value in values if isinstance(value, list)]
        containers = [vars(optimizer), groups, *groups, *self.members(), *lists, *hooks]
        can_watch = _is_plain(values) and all(isinstance(x, (list, dict)) for x in containers)
        self._watch = watch(containers) if can_watch else None

    def conditions(self) -> Any:
        """All that a program compiles in."""
        if not (self._watch and self._watch()):  # saves a call in every step
            self.refresh()
        return self._conditions

    def training(self, model: Any, options: Options) -> Training:
        self._names = {id(p): name for name, p in model.named_parameters()}
        self._tell_names()
        self.refresh()
        adapts = options.Training.automatic_loss_scaling
        groups = list(map(Group, self.rules, self.members()))
        return self._whole._replace(
            groups=groups, scales_loss=self._whole.scales_loss or adapts, adapts_scale=adapts
        )

    def members(self) -> list[list[Tensor]]:
        return [group["params"] for group in self.optimizer.param_groups]

    def rule_by_parameter(self) -> dict[int, UpdateRule]:
        return {
            id(p): rule
            for rule, group in zip(self.rules, self.members(), strict=True)
            for p in group
        }

    def state_tensor(self, parameter: Tensor, key: str, rule: UpdateRule) -> tuple[Tensor, bool]:
        """A moment or step count, and whether it has yet to be put in the optimizer's state."""
        frontend, stored = self._frontend, self.optimizer.state.get(parameter, {})
        like, initial = (
            rule.type_of(key, Array(frontend.to_numpy(parameter))),
            rule.initial.get(key, 0),
        )
        shape, dtype = fixed_shape(like.shape), like.dtype
        if key == "step" and rule.operator == "SgdUpdate":
            # PyTorch stores no count for SGD, whose first step is the one without a buffer.
            started = initial or stored.get("momentum_buffer") is not None
            return frontend.from_numpy(np.array(started, dtype)), False
        if (old := stored.get(key)) is None:
            return frontend.from_numpy(np.full(shape, initial, dtype)), True
        is_tensor = isinstance(old, frontend.library.Tensor)
        array = frontend.to_numpy(old) if is_tensor else np.array(old)
        if array.shape != shape:
            raise Error(
                f"The optimizer's {key} has the shape {array.shape}, and should have {shape}."
            )
        if is_tensor and array.dtype == dtype:
            return old, False
        return frontend.from_numpy(array.astype(dtype)), True

    def _tell_names(self) -> None:
        if self._shared and self._names is not None:
            self.optimizer._know_names(self._names)

    def _algorithm_of(self, optimizer: Any) -> Callable[[Settings], UpdateRule]:
        stock = self._frontend.library.optim
        for kind in type(optimizer).__mro__:
            if "_update_rule" in vars(kind):
                return optimizer._update_rule  # type: ignore[no-any-return]
            if kind.__name__ in ALGORITHMS and kind is getattr(stock, kind.__name__, None):
                return ALGORITHMS[kind.__name__]
            if "step" in vars(kind) and not _only_wraps(kind):
                break
        raise UsageError(
            f"Unsupported optimizer type {type(optimizer).__name__}. Use {', '.join(ALGORITHMS)}, "
            "one of tilegrad.optim, or a subclass that keeps their step()."
        )


def _has_stepped(optimizer: Any) -> bool:
    """Adagrad has state from the start."""
    return any(state.get("step", bool(state)) for state in optimizer.state.values())


def _only_wraps(kind: Any) -> bool:
    """PyTorch gives each class a profiling wrapper around the `step` that it inherits."""
    return unwrap(kind.step) is unwrap(getattr(kind.__mro__[1], "step", object))


def _is_plain(value: Any) -> bool:
    """A learning rate that is a tensor can change without being assigned."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str))
