"""Settings for compiling and running a model."""

from __future__ import annotations

import copy
from typing import Any, Self

from tilegrad.frontends import seed_hosts
from tilegrad_compiler.errors import Error, FrozenError, UsageError


class Options:
    """Setters chain. Passing the object to a wrapper freezes it; `clone` gives an editable copy."""

    def __init__(self) -> None:
        self._frozen = False
        self._values: dict[str, Any] = {"native_kernels": True, "use_model": False}

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(f"Options has no attribute or set value {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"Options are changed by their setters, not by assigning {name}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"

    def clone(self) -> Self:
        """An editable copy."""
        twin = copy.deepcopy(self)
        twin._frozen = False
        return twin

    def randomSeed(self, random_seed: int) -> Self:
        """Seeds dropout and the other random operators, and the host's generator too."""
        self._set("random_seed", random_seed, int)
        seed_hosts(random_seed)
        return self

    def useIpuModel(self, use_model: bool) -> Self:
        """Chooses the IPU simulator instead of onnxruntime. Only False is supported."""
        if use_model:
            raise Error("This version has no IPU simulator. Leave it off to run on onnxruntime.")
        return self._set("use_model", use_model, bool)

    def useNativeKernels(self, use: bool) -> Self:
        """With False, standard ONNX operators do all the arithmetic. Slower; for comparing."""
        return self._set("native_kernels", use, bool)

    def _set(self, name: str, value: Any, kind: type) -> Self:
        if self._frozen:
            raise FrozenError("Can't modify frozen Options: they are in use. Edit a clone().")
        if not isinstance(value, kind):
            raise UsageError(f"Unexpected type {type(value)} for {name}: expected {kind.__name__}.")
        self._values[name] = value
        return self

    def _freeze(self) -> Self:
        self._frozen = True
        return copy.deepcopy(self)
