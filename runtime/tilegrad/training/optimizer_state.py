"""An optimizer's part of the state file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilegrad.frontends.interface import Tensor
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT32, FLOAT64, NDArray
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.optimizers import SHARED_SETTINGS, UpdateRule

Named = Mapping[str, Tensor]
State = Mapping[str, NDArray]


def described(link: OptimizerLink) -> str:
    """Each group's formula, as in `adam decoupled`. Adam's and AdamW's tensors look alike."""
    if not link.algorithm:
        return type(link.optimizer).__name__
    formulas = (
        [
            rule.operator.removesuffix("Update").lower(),
            *(k for k, on in rule.attributes.items() if on),
        ]
        for rule, _ in link.groups()
    )
    return ", ".join(map(" ".join, formulas))


def settings(link: OptimizerLink) -> dict[str, NDArray]:
    return {name: np.array(number) for name, number in link.settings().items()}


def moments(link: OptimizerLink, tensors: Named) -> dict[str, NDArray]:
    return {
        f"optimizer.{name}.{key}": link.moments.to_numpy(tensor)
        for name, weight, rule in _trained(link, tensors)
        if weight.requires_grad or link.optimizer.state.get(weight)
        for key, tensor in link.moments.of(weight, rule).items()
    }


def types_under(
    link: OptimizerLink, tensors: Named, state: State, found: Mapping[str, Value]
) -> Iterator[dict[str, Value]]:
    """Each weight's moments, once the file's hyper-parameters apply: momentum adds one."""
    for key in () if link.shared_settings else SHARED_SETTINGS:
        if state[name := f"optimizer.{key}"] != settings(link)[name]:
            raise Error(f"The file sets {key}, which only the optimizers of tilegrad.optim have.")
    groups = zip(link.optimizer.param_groups, _changes(link, state), strict=True)
    rules = [link.rule_of(group | changes) for group, changes in groups]
    for name, weight, rule in _trained(link, tensors, rules):
        like = Array(link.moments.to_numpy(weight))
        types = {f"optimizer.{name}.{key}": rule.type_of(key, like) for key in rule.state}
        yield {key: _as_found(x, found.get(key, x)) for key, x in types.items()}


def _as_found(expected: Value, found: Value) -> Value:
    """A count may be of either precision, and a float16 moment is widened when it is used."""
    pair = found.dtype, expected.dtype
    fits = pair == (FLOAT16, FLOAT32) or (not expected.ndim and set(pair) == {FLOAT32, FLOAT64})
    return Value(expected.shape, found.dtype) if fits else expected


def restore(link: OptimizerLink, tensors: Named, state: State) -> None:
    optimizer = link.optimizer
    for group, changes in zip(optimizer.param_groups, _changes(link, state), strict=True):
        for key, value in changes.items():
            if hasattr(group.get(key), "fill_"):
                group[key].fill_(value)
            else:
                group[key] = value
    for key in link.shared_settings:
        setattr(optimizer, key, float(state[f"optimizer.{key}"]))
    for name, weight, rule in _trained(link, tensors):
        found = {k: state[key] for k in rule.state if (key := f"optimizer.{name}.{k}") in state}
        has_begun = any(
            (x != np.array(rule.initial.get(k, 0), x.dtype)).any() for k, x in found.items()
        )
        counts_steps = rule.state == rule.stored_state  # or else any state says that it has begun
        if (optimizer.state.pop(weight, None) and counts_steps and found) or has_begun:
            copies = {
                key: link.moments.from_numpy(np.require(x, requirements="W"))
                for key, x in found.items()
            }
            link.moments.store(weight, rule, {k: x.to(weight.device) for k, x in copies.items()})


def _changes(link: OptimizerLink, state: State) -> list[dict[str, Any]]:
    """For each group, the settings in which the file differs, under the group's keys."""
    present, found = settings(link), []
    for number, (rule, _) in enumerate(link.groups()):
        names = {key: f"optimizer.{number}.{key}" for key in rule.hyperparameters}
        new: dict[str, Any] = {
            k: float(state[n]) for k, n in names.items() if state[n] != present[n]
        }
        if [new.pop(key) for key in ("beta1", "beta2") if key in new]:
            new["betas"] = float(state[names["beta1"]]), float(state[names["beta2"]])
        found.append(new)
    return found


def _trained(
    link: OptimizerLink, tensors: Named, rules: Sequence[UpdateRule] = ()
) -> Iterator[tuple[str, Tensor, UpdateRule]]:
    names = {id(tensor): name for name, tensor in tensors.items()}
    for i, (rule, weights) in enumerate(link.groups()):
        for weight in weights:
            if id(weight) in names:
                yield names[id(weight)], weight, rules[i] if rules else rule
