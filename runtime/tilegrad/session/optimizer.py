"""Follows the user's optimizer: its groups, its hyper-parameters and its state."""

from __future__ import annotations

import copy
from inspect import unwrap
from typing import Any

import numpy as np

from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad_compiler.core.dtypes import FLOAT32, NDArray
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.training.optimizers import ALGORITHMS, Group, UpdateRule

_MOST_SETTINGS = 8


class OptimizerLink:
    def __init__(self, optimizer: Any, frontend: Frontend) -> None:
        self._frontend = frontend
        self.settings: dict[int, NDArray] = {}
        """Each group's hyper-parameters, in arrays that programs stay bound to."""
        self.rules: list[UpdateRule] = []
        self._seen: list[list[Any]] = []
        self.optimizer: Any = None
        self._algorithm: Any = None
        self.follow(optimizer)

    def follow(self, optimizer: Any) -> None:
        """State carries over to a new optimizer of the same kind that has none of its own."""
        algorithm = self._algorithm_of(optimizer)
        if algorithm is self._algorithm and not optimizer.state:
            members = {id(p) for group in optimizer.param_groups for p in group["params"]}
            old = self.optimizer.state
            optimizer.state.update({p: dict(old[p]) for p in old if id(p) in members})
        self.optimizer, self._algorithm, self._seen = optimizer, algorithm, []
        self.refresh()

    def refresh(self) -> None:
        """Reads the hyper-parameters again, if any of them may have changed."""
        groups = self.optimizer.param_groups
        if self._frontend.has_step_hooks(self.optimizer):
            raise Error("An optimizer's step hooks cannot be compiled. Run that code in your loop.")
        seen = [[v for key, v in group.items() if key != "params"] for group in groups]
        if self._seen and seen == self._seen:
            return
        self.rules = [self._algorithm(group) for group in groups]
        for number, (rule, group) in enumerate(zip(self.rules, groups, strict=True)):
            values = rule.settings(group)
            self.settings.setdefault(number, np.zeros(_MOST_SETTINGS))[: len(values)] = values
        self._seen = copy.deepcopy(seen) if _is_plain(seen) else []

    def groups(self) -> list[Group]:
        return list(map(Group, self.rules, self.members()))

    def members(self) -> list[list[Tensor]]:
        return [group["params"] for group in self.optimizer.param_groups]

    def state_tensor(self, parameter: Tensor, key: str) -> tuple[Tensor, bool]:
        """A moment or step count, and whether it has yet to be put in the optimizer's state."""
        frontend, stored = self._frontend, self.optimizer.state.get(parameter, {})
        weight = frontend.to_numpy(parameter)
        shape, dtype = ((), FLOAT32) if key == "step" else (weight.shape, weight.dtype)
        if key == "step" and self._algorithm is ALGORITHMS["SGD"]:
            # PyTorch stores no count for SGD, whose first step is the one without a buffer.
            started = stored.get("momentum_buffer") is not None
            return frontend.from_numpy(np.array(started, dtype)), False
        if (old := stored.get(key)) is None:
            return frontend.from_numpy(np.zeros(shape, dtype)), True
        is_tensor = isinstance(old, frontend.library.Tensor)
        array = frontend.to_numpy(old) if is_tensor else np.array(old)
        if array.shape != shape:
            raise Error(
                f"The optimizer's {key} has the shape {array.shape}, and should have {shape}."
            )
        if is_tensor and array.dtype == dtype:
            return old, False
        return frontend.from_numpy(array.astype(dtype)), True

    def _algorithm_of(self, optimizer: Any) -> Any:
        stock = self._frontend.library.optim
        for kind in type(optimizer).__mro__:
            if kind.__name__ in ALGORITHMS and kind is getattr(stock, kind.__name__):
                return ALGORITHMS[kind.__name__]
            if "step" in vars(kind) and not _only_wraps(kind):
                break
        raise UsageError(
            f"Unsupported optimizer type {type(optimizer).__name__}. Use {', '.join(ALGORITHMS)}, "
            "or a subclass that keeps their step()."
        )


def _only_wraps(kind: Any) -> bool:
    """PyTorch gives each class a profiling wrapper around the `step` that it inherits."""
    return unwrap(kind.step) is unwrap(getattr(kind.__mro__[1], "step", object))


def _is_plain(value: Any) -> bool:
    """A learning rate that is a tensor can change without being assigned."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str))
