"""The base of all optimizers: parameter groups and their state."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager.nn._parameter import clear_gradients
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError, MissingMethodError


class Optimizer:
    """Holds `param_groups` and `state`. A subclass defines `step`."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise InvalidTypeError(
                "params must be an iterable of Tensors or dicts, such as model.parameters(), and "
                f"not one {type(params).__name__}."
            )
        if not (given := list(params)):
            raise InvalidValueError("optimizer got an empty parameter list")
        self.defaults = defaults
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __repr__(self) -> str:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(repr, groups))})"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds `params` with settings of their own. The defaults fill in the rest."""
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        if not all(isinstance(x, Tensor) for x in parameters):
            raise InvalidTypeError("optimizer can only optimize Tensors")
        if not all(x.is_leaf or x.retains_grad for x in parameters):
            raise InvalidValueError("can't optimize a non-leaf Tensor")
        if not set(parameters).isdisjoint(self._parameters()):
            raise InvalidValueError("some parameters appear in more than one parameter group")
        self.param_groups.append({**self.defaults, **param_group, "params": parameters})

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients of all parameters, or fills them with zeros."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters from their gradients."""
        raise MissingMethodError(f"{type(self).__name__} must define step.")

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's layout, where numbers stand for the parameters."""
        numbers = {x: number for number, x in enumerate(self._parameters())}
        return {
            "state": {numbers[x]: state for x, state in self.state.items() if x in numbers},
            "param_groups": [
                {**group, "params": [numbers[x] for x in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a copy of what `state_dict` gave, for groups of the same sizes."""
        saved = copy.deepcopy(state_dict)
        groups = saved["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise InvalidValueError(
                "the loaded state has other parameter groups than the optimizer"
            )
        numbers = (number for group in groups for number in group["params"])
        parameters = dict(zip(numbers, self._parameters(), strict=True))
        self.state = defaultdict(dict, {parameters[n]: s for n, s in saved["state"].items()})
        self.param_groups = [
            {**self.defaults, **group, "params": [parameters[n] for n in group["params"]]}
            for group in groups
        ]

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]
