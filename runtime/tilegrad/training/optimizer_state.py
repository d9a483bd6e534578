"""An optimizer's part of the state file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilegrad.frontends.interface import Tensor
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.optimizers import SHARED_SETTINGS, UpdateRule

Named = Mapping[str, Tensor]
State = Mapping[str, NDArray]


def described(link: OptimizerLink) -> str:
    """Each group's formula, as in `adam decoupled`. Adam's and AdamW's tensors look alike."""
    link.refresh()
    formulas = (
        [
            rule.operator.removesuffix("Update").lower(),
            *(k for k, on in rule.attributes.items() if on),
        ]
        for rule in link.rules
    )
    return ", ".join(map(" ".join, formulas))


def settings(link: OptimizerLink) -> dict[str, NDArray]:
    link.refresh()
    found = {
        f"optimizer.{key}": link.settings[None][i, ...] for i, key in enumerate(SHARED_SETTINGS)
    }
    for number, rule in enumerate(link.rules):
        for i, key in enumerate(rule.hyperparameters):
            found[f"optimizer.{number}.{key}"] = link.settings[number][i, ...]
    return found


def moments(link: OptimizerLink, tensors: Named) -> dict[str, NDArray]:
    return {
        f"optimizer.{name}.{key}": link._frontend.to_numpy(link.state_tensor(weight, key, rule)[0])
        for name, weight, rule in _trained(link, tensors, link.rules)
        if weight.requires_grad or link.optimizer.state.get(weight)
        for key in rule.state
    }


def types_under(link: OptimizerLink, tensors: Named, state: State) -> Iterator[dict[str, Value]]:
    """Each weight's moments, once the file's hyper-parameters apply: momentum adds one."""
    for key in () if link._shared else SHARED_SETTINGS:
        if state[name := f"optimizer.{key}"] != settings(link)[name]:
            raise Error(f"The file sets {key}, which only the optimizers of tilegrad.optim have.")
    groups = zip(link.optimizer.param_groups, _changes(link, state), strict=True)
    rules = [link._algorithm(group | changes) for group, changes in groups]
    for name, weight, rule in _trained(link, tensors, rules):
        like = Array(link._frontend.to_numpy(weight))
        yield {f"optimizer.{name}.{key}": rule.type_of(key, like) for key in rule.state}


def restore(link: OptimizerLink, tensors: Named, state: State) -> None:
    optimizer, frontend = link.optimizer, link._frontend
    for group, changes in zip(optimizer.param_groups, _changes(link, state), strict=True):
        for key, value in changes.items():
            if isinstance(group.get(key), frontend.library.Tensor):
                group[key].fill_(value)
            else:
                group[key] = value
    for key in set(link._shared) & set(SHARED_SETTINGS):
        setattr(optimizer, key, float(state[f"optimizer.{key}"]))
    link.refresh()
    for name, weight, rule in _trained(link, tensors, link.rules):
        found = {k: state[key] for k in rule.state if (key := f"optimizer.{name}.{k}") in state}
        has_begun = any(
            (x != np.array(rule.initial.get(k, 0), x.dtype)).any() for k, x in found.items()
        )
        had_state = optimizer.state.pop(weight, None)
        if rule.operator == "SgdUpdate":  # PyTorch's has no count, and begins with its buffer
            found.pop("step", None)
            had_state = None
        if found and (has_begun or had_state):
            optimizer.state[weight] = {k: frontend.from_numpy(x.copy()) for k, x in found.items()}


def _changes(link: OptimizerLink, state: State) -> list[dict[str, Any]]:
    """For each group, the settings in which the file differs, under the group's keys."""
    present, found = settings(link), []
    for number, rule in enumerate(link.rules):
        names = {key: f"optimizer.{number}.{key}" for key in rule.hyperparameters}
        new: dict[str, Any] = {
            k: float(state[n]) for k, n in names.items() if state[n] != present[n]
        }
        if [new.pop(key) for key in ("beta1", "beta2") if key in new]:
            new["betas"] = float(state[names["beta1"]]), float(state[names["beta2"]])
        found.append(new)
    return found


def _trained(
    link: OptimizerLink, tensors: Named, rules: Sequence[UpdateRule]
) -> Iterator[tuple[str, Tensor, UpdateRule]]:
    names = {id(tensor): name for name, tensor in tensors.items()}
    for rule, weights in zip(rules, link.members(), strict=True):
        for weight in weights:
            if id(weight) in names:
                yield names[id(weight)], weight, rule
