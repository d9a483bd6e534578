"""Recipes for variables, which let one graph serve many sets of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain, count
from typing import Any

import numpy as np

from tilegrad.xl import dtypes
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.addons.tree import Tree
from tilegrad.xl.errors import check
from tilegrad.xl.tensor import Tensor, graph_input, variable
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError

Samples = Callable[[], Any] | Iterable[Any]


class VariableFactory:
    """Each variable takes the next sample. The first sample gives the shape."""

    def __init__(
        self,
        data_iter: Samples,
        dtype: dtypes.dtype | None = None,
        name: str | None = None,
        by_ref: bool = False,
    ) -> None:
        self.name, self.by_ref = name, by_ref
        if callable(data_iter):
            dtypes.host_data(data_iter(), dtype)  # as popxl-addons does, so seeded weights agree
            self._samples: Iterable[Any] = (data_iter() for _ in count())
        elif isinstance(data_iter, Iterable) and not hasattr(data_iter, "shape"):
            self._samples = iter(data_iter)
        else:
            raise InvalidTypeError(
                f"The data of '{name}' must be a function without arguments or an iterable of "
                f"arrays, not {type(data_iter).__name__}. For one array, pass `lambda: array`."
            )
        first = dtypes.host_data(self._next(), dtype)
        self._samples = chain([first], self._samples)
        self.shape, self.dtype = first.shape, dtypes.as_dtype(first.dtype)

    def create_input(self, name: str | None = None) -> Tensor:
        """Appends an input for such a variable to the current graph."""
        return graph_input(self.shape, self.dtype, name or self.name, self.by_ref)

    def create_tensor(self, name: str | None = None) -> Tensor:
        """A new variable, which starts as the next sample."""
        data = self._next()
        check(
            np.shape(data) == self.shape,
            f"A sample for '{self.name}' has the shape {np.shape(data)}, not {self.shape}.",
        )
        return variable(data, self.dtype, name or self.name)

    def _next(self) -> Any:
        for sample in self._samples:
            return sample
        raise InvalidValueError(f"The data for '{self.name}' has run out of samples.")


class NamedVariableFactories(Tree[VariableFactory]):
    """The recipes for a module's variables, by dotted name."""

    def init(self, prefix: str | None = None) -> NamedTensors:
        """New variables, created in alphabetical order."""
        keys, factories = self.unpack()
        names = [f"{prefix}.{key}" if prefix else key for key in keys]
        return NamedTensors.pack(keys, map(VariableFactory.create_tensor, factories, names))
