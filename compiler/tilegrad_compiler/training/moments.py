"""A weight's optimizer state, as the host's tensors."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT64, NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import NUMPY, Array, Value, constant
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.optimizers import Settings, UpdateRule

Tensor = Any

_UNDERFLOW = 2.0**-25
"""The most that float16 rounds to zero. Dividing by less could throw a weight far away."""


class Moments(NamedTuple):
    """`stored` is the optimizer's `state`. The functions convert its library's tensors."""

    stored: MutableMapping[Tensor, dict[str, Any]]
    to_numpy: Callable[[Tensor], NDArray]
    from_numpy: Callable[[NDArray], Tensor]

    def of(self, weight: Tensor, rule: UpdateRule) -> dict[str, Tensor]:
        """All that the rule takes. What the optimizer lacks, or has in another type, is new."""
        stored, state = self.stored.get(weight, {}), dict[str, Tensor]()
        for key in rule.state:
            like = rule.type_of(key, Array(elements := self.to_numpy(weight)))
            shape, old = fixed_shape(like.shape), stored.get(key)
            if key not in rule.stored_state:
                old = rule.initial.get(key) or any(stored.get(k) is not None for k in rule.moments)
            if old is None:  # PyTorch's fused optimizers take a weight's layout for its moments'
                array = np.full_like(elements, rule.initial.get(key, 0), like.dtype, shape=shape)
            else:
                array = self.to_numpy(old) if hasattr(old, "detach") else np.array(old)
            if array.shape != shape:
                raise Error(f"The optimizer's {key} has the shape {array.shape}, not {shape}.")
            if key == "exp_avg_sq" and array.dtype == FLOAT16 != like.dtype:
                is_lost = (array == 0) & (self.to_numpy(state["exp_avg"]) != 0)
                old, array = None, np.where(is_lost, _UNDERFLOW, array.astype(like.dtype))
            if type(array) is not type(elements):  # on another device, as a loaded count is
                old, given, array = None, array, np.full_like(elements, 0, like.dtype, shape=shape)
                array[...] = given
            fits = hasattr(old, "detach") and array.dtype == like.dtype
            state[key] = old if fits else self.from_numpy(array.astype(like.dtype, copy=False))
        return state

    def store(self, weight: Tensor, rule: UpdateRule, state: dict[str, Tensor]) -> None:
        for key in rule.stored_state:
            self.stored[weight][key] = state[key]

    def update(self, weight: Tensor, gradient: Value, rule: UpdateRule, group: Settings) -> None:
        """One eager step."""
        state = self.of(weight, rule)
        settings = [constant(number, FLOAT64) for number in rule.settings(group)]
        old, *moments = (Array(self.to_numpy(x)) for x in (weight, *state.values()))
        results = [np.array(NUMPY.known(y)) for y in rule.apply(old, gradient, settings, moments)]
        for tensor, new in zip((weight, *state.values()), results, strict=True):
            tensor.detach().copy_(self.from_numpy(new))
        self.store(weight, rule, state)
