"""What PopTorch's optimizers add to PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilegrad.frontends.pytorch import PyTorch
from tilegrad.poptorch.settings.base import half_or_single
from tilegrad.training.optimizers import LINKS, OptimizerLink
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.pytorch.types import to_numpy
from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT64, DType
from tilegrad_compiler.core.values import Array, Value, constant
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.training.gradients import clipped
from tilegrad_compiler.training.moments import Moments
from tilegrad_compiler.training.optimizers import SHARED_SETTINGS, Settings, UpdateRule

_FRONTEND = PyTorch()
_PARAMETER_NAMES = {"lr": "learningRate", "weight_decay": "weightDecay"}


class VariableAttributes:
    """Which settings PopTorch would compile in. Here every one may change, whatever this says."""

    def __init__(self, variable: Iterable[str], known: Iterable[str]) -> None:
        self._variable, self._known = set(variable), set(known)

    def isConstant(self, attr: str) -> bool:
        """True unless the setting was given to the constructor or marked as variable."""
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        """Changes what `isConstant` says, and nothing else."""
        self._variable.discard(self._checked(attr))

    def markAsVariable(self, attr: str) -> None:
        """Changes what `isConstant` says, and nothing else."""
        self._variable.add(self._checked(attr))

    def _checked(self, attr: str) -> str:
        if attr not in self._known:
            raise UsageError(
                f"Unknown attribute {attr}. Choose from {', '.join(sorted(self._known))}."
            )
        return attr


class Optimizer(torch.optim.Optimizer):
    """The base of `tilegrad.optim`'s classes."""

    _DEFAULTS: ClassVar[Mapping[str, Any]]
    """Of the settings that each group has."""
    _SHARED: ClassVar[Mapping[str, Any]]
    """The defaults of those that are attributes of the optimizer."""
    _PREFIXES: ClassVar[Mapping[str, str]]
    """PopTorch's name for each piece of state, before a parameter's name."""

    loss_scaling: float
    max_grad_norm = math.inf
    accum_type: torch.dtype

    def _set_up(self, params: Any, given: Mapping[str, Any], **more_defaults: Any) -> None:
        """None stands for a default. PyTorch's constructor checks the settings that it knows."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, default in self._SHARED.items():
            setattr(self, name, given.get(name, default))
            if name.endswith("accum_type"):
                half_or_single(getattr(self, name), UsageError)
        settings = {name: given.get(name, default) for name, default in self._DEFAULTS.items()}
        known = [*self._DEFAULTS, *self._SHARED, *more_defaults]
        self.variable_attrs = VariableAttributes(given.keys() & set(known), known)
        self._names: list[str] | None = None
        self._loaded: tuple[Any, Any] = None, None
        super().__init__(params, **settings or {"defaults": {}})
        more = {name: given.get(name, default) for name, default in more_defaults.items()}
        self.defaults.update(more)
        for group in self.param_groups:
            group.update({name: value for name, value in more.items() if name not in group})

    def _update_rule(self, group: Settings) -> UpdateRule:
        raise NotImplementedError

    def _stored(self, rule: UpdateRule, types: Mapping[str, torch.dtype]) -> UpdateRule:
        storage: dict[str, DType] = {key: half_or_single(t, UsageError) for key, t in types.items()}
        return rule._replace(storage=storage)

    def __getstate__(self) -> dict[str, Any]:
        ours = (*self._SHARED, "variable_attrs", "_names", "_loaded")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates eagerly from `.grad`, which is not scaled."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if (recorder := active_recorder.get()) and recorder.update_by_formula(self):
            return loss
        if any(p.is_cuda for p, _ in self._members()):
            raise Error("On a GPU, tilegrad.optim steps only in trainingModel or tilegrad.jit.")
        members = [(p, group) for p, group in self._members() if p.grad is not None]
        gradients: dict[str, Value] = {
            str(i): Array(to_numpy(p.grad.to_dense()))
            for i, (p, _) in enumerate(members)
            if p.grad is not None
        }
        if math.isfinite(self.max_grad_norm):
            gradients = clipped(gradients, constant(self.max_grad_norm, FLOAT64))
        for (weight, group), g in zip(members, gradients.values(), strict=True):
            self._moments().update(weight, g, self._update_rule(group), group)
        return loss

    def _members(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        return ((p, group) for group in self.param_groups for p in group["params"])

    def _moments(self) -> Moments:
        return Moments(self.state, _FRONTEND.to_numpy, _FRONTEND.from_numpy)

    def _scale_of(self, key: str, group: Settings) -> float:
        """The factor by which PopTorch stores a piece of state."""
        return 1

    def _named_state(self) -> Iterator[tuple[str, Tensor, str, Tensor, float]]:
        for (weight, group), name in zip(self._members(), self._names or (), strict=False):
            if name and weight.requires_grad:
                for key, tensor in self._moments().of(weight, self._update_rule(group)).items():
                    if prefix := self._PREFIXES.get(key):
                        scale = self._scale_of(key, group)
                        yield prefix + name, weight, key, tensor * scale, scale

    def _know_names(self, names: Mapping[int, str]) -> None:
        """An executor tells the parameters' names, by which loaded state finds its place."""
        self._names = [names.get(id(p), "") for p, _ in self._members()]
        self._take_loaded()

    def _take_loaded(self) -> None:
        (loaded, _), self._loaded = self._loaded, (None, None)
        for name, weight, key, now, scale in list(self._named_state()) if loaded else ():
            if name in loaded and not now.equal(
                new := loaded[name].reshape(now.shape).to(now.dtype)
            ):
                self.state[weight][key] = new / scale

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's, with `ipu_state` and `ipu_param`, which are None before compiling."""
        ipu_state, ipu_param = self._loaded
        if self._names is not None:
            ipu_state = {name: tensor for name, _, _, tensor, _ in self._named_state()}
            ipu_param = {"lossScaling_FLOAT": torch.tensor(float(self.loss_scaling))}
            for (_, group), name in zip(self._members(), self._names, strict=False):
                rule = self._update_rule(group)
                for key, value in zip(rule.hyperparameters, rule.settings(group), strict=True):
                    ipu_param[f"{_PARAMETER_NAMES.get(key, key)}___specific___{name}"] = (
                        torch.tensor(value)
                    )
        return super().state_dict() | {"ipu_state": ipu_state, "ipu_param": ipu_param}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a `state_dict()` of ours or of PopTorch's."""
        if not {"ipu_state", "ipu_param"} <= state_dict.keys():
            raise Error(
                "Only IPU optimizer states can be loaded. Load this one into torch.optim's class."
            )
        super().load_state_dict(state_dict)
        numbers = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        for (weight, _), number in zip(self._members(), numbers, strict=True):
            if number in state_dict["state"]:  # PyTorch would round it to the weight's type
                saved = state_dict["state"][number].items()
                self.state[weight] = {
                    k: x.clone() if isinstance(x, Tensor) else x for k, x in saved
                }
        self._loaded = state_dict["ipu_state"], state_dict["ipu_param"]
        if self._names is not None:
            self._take_loaded()


class _Link(OptimizerLink):
    shared_settings = SHARED_SETTINGS

    def formula(self, group: Settings) -> UpdateRule:
        return self.optimizer._update_rule(group)  # type: ignore[no-any-return]

    def accumulator(self) -> DType | None:
        is_half = half_or_single(self.optimizer.accum_type, UsageError) == FLOAT16
        return FLOAT16 if is_half else None

    def tell_names(self, names: Mapping[int, str]) -> None:
        self.optimizer._know_names(names)


LINKS[Optimizer] = _Link
