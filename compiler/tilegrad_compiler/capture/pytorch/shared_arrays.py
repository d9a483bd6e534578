"""Numpy arrays that in eager code would share their memory with a tensor."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import constant
from tilegrad_compiler.errors import Error


@dataclass
class SharedArray:
    """A write to the array reaches the tensor. One to the tensor is refused while both are held."""

    tensor: Tensor
    alias: Alias
    array: NDArray
    location: str

    def __post_init__(self) -> None:
        self._elements, self._version = self.array.tobytes(), self.alias.root.version
        self._next_node = private.next_node_number()

    def follow(self) -> int | None:
        """If the array has changed: the first autograd node that cannot have seen it before."""
        if self.alias.root.version > self._version and self._is_held():
            raise Error(
                "This writes to a tensor that shares its memory with a numpy array, which a "
                "compiled step cannot change. Write to a clone(), or give numpy a copy."
            )
        self._version = self.alias.root.version
        last_read, self._next_node = self._next_node, private.next_node_number()
        if self.array.tobytes() == self._elements:
            return None
        self.alias.write(constant(self.array.copy()), with_gradient=False)
        self.__post_init__()
        return int(last_read)

    def _is_held(self) -> bool:
        """By anything but this object, or the array itself in the case of its base."""
        if sys.getrefcount(self.array) > 2:
            return True
        if self.array.base is None:
            return False
        return not isinstance(self.array.base, np.ndarray) or sys.getrefcount(self.array.base) > 2
