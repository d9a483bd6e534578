"""Tensors, and the ways to make one without an operation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilegrad import xl
from tilegrad.xl import dtypes
from tilegrad.xl.errors import check, check_type
from tilegrad.xl.graph import Graph, gcg
from tilegrad.xl.replicas import Spread
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError

if TYPE_CHECKING:
    from tilegrad.xl.remote import RemoteBuffer


def whole_numbers(given: Iterable[int]) -> tuple[int, ...]:
    """A shape, or a list of axes."""
    try:
        numbers = tuple(given)
        if (whole := tuple(map(int, numbers))) == numbers:
            return whole
    except (TypeError, ValueError):
        pass
    raise InvalidTypeError(f"Expected a sequence of whole numbers, such as (2, 3), not {given!r}.")


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor's shape and element type."""

    shape: tuple[int, ...]
    dtype: dtypes.dtype
    meta_shape: tuple[int, ...] = field(compare=False)
    """Of the whole, if this is one replica's shard."""

    def __init__(self, shape: Iterable[int], dtype: Any, meta_shape: Sequence[int] = ()) -> None:
        sizes = whole_numbers(shape)
        check(min(sizes, default=0) >= 0, f"The shape {sizes} has a negative size.")
        vars(self).update(
            shape=sizes, dtype=dtypes.as_dtype(dtype), meta_shape=whole_numbers(meta_shape)
        )

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def type_of(spec: TensorSpec) -> Value:
    return Value(spec.shape, dtypes.numpy_type(spec.dtype))


def spec_of(value: Value) -> TensorSpec:
    return TensorSpec(fixed_shape(value.shape), value.dtype)


class Tensor:
    """A value in a graph. `==` and `hash` mean the same tensor."""

    __array_ufunc__ = None  # makes `array * tensor` call our `__rmul__`

    def __init__(
        self, graph: Graph, spec: TensorSpec, name: str, updates: Tensor | None = None
    ) -> None:
        self.spec, self.shape, self.dtype = spec, spec.shape, spec.dtype
        self.meta_shape = spec.meta_shape
        self.name = graph._names.claim("/".join([*graph._scopes, name]))
        self._graph = graph
        # The result of an in-place operation is another name for the tensor that it changed.
        self._storage: Tensor = self if updates is None else updates._storage

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id}: {self.spec})"

    @property
    def id(self) -> str:
        """The name, after that of its graph unless that is the main graph."""
        in_main = self._graph is self._graph.ir.main_graph
        return self.name if in_main else f"{self._graph.name}/{self.name}"

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        """A copy with the axes in reverse order."""
        return xl.ops.transpose(self)

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        """A copy with the axes in this order, or else reversed."""
        return xl.ops.transpose(self, permutation)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """A copy in another shape. One size may be -1."""
        return xl.ops.reshape(self, shape)

    def flatten(self) -> Tensor:
        """A copy as a vector."""
        return xl.ops.flatten(self)

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows."""
        return xl.ops.detach(self)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        """The same value on another IPU."""
        return xl.ops.ipu_copy(self, destination, source)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError(f"The scalar {self} has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        """True, as for any object, unless that would pass for the outcome of a comparison."""
        if self.dtype == dtypes.bool_:
            raise InvalidTypeError(f"{self} has no value until the program runs. Use `ops.where`.")
        return True

    def __array__(self, *_: object, **__: object) -> NDArray:
        raise InvalidTypeError(
            f"{self} has no data on the host. Use `Session.get_tensor_data` or a stream."
        )

    def __getitem__(self, key: Any) -> Tensor:
        return xl.ops.layout.subscript(self, key)

    def __add__(self, other: Operand) -> Tensor:
        return xl.ops.add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return xl.ops.add(other, self)

    def __iadd__(self, other: Operand) -> Tensor:
        return xl.ops.add_(self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return xl.ops.sub(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return xl.ops.sub(other, self)

    def __isub__(self, other: Operand) -> Tensor:
        return self._rebound("-") - other

    def __mul__(self, other: Operand) -> Tensor:
        return xl.ops.mul(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return xl.ops.mul(other, self)

    def __imul__(self, other: Operand) -> Tensor:
        return self._rebound("*") * other

    def __truediv__(self, other: Operand) -> Tensor:
        return xl.ops.div(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return xl.ops.div(other, self)

    def __itruediv__(self, other: Operand) -> Tensor:
        return self._rebound("/") / other

    def __pow__(self, other: Operand) -> Tensor:
        return xl.ops.pow(self, other)

    def __matmul__(self, other: Operand) -> Tensor:
        return xl.ops.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return xl.ops.matmul(other, self)

    def __neg__(self) -> Tensor:
        return xl.ops.negate(self)

    def _rebound(self, sign: str) -> Tensor:
        """`w -= step` would look like an update of a weight, and change nothing."""
        if isinstance(self._storage, Variable) or self._storage in self._graph._by_ref:
            raise InvalidTypeError(
                f"Only `+=` works in place, so `{sign}=` would leave {self.name} as it is. Update "
                f"it with `+=` or `ops.scaled_add_`, or write `y = x {sign} ...` for a new tensor."
            )
        return self


Operand: TypeAlias = Tensor | NDArray | float
HostTensor: TypeAlias = NDArray


class TensorByRef(Tensor):
    """Annotates a parameter whose in-place changes reach the caller's tensor."""


class _Stored(Tensor):
    def __init__(self, data: NDArray, name: str, spec: TensorSpec | None = None) -> None:
        self._value = Array(data)
        super().__init__(gcg(), spec or spec_of(self._value), name)


class Variable(_Stored):
    """A tensor that keeps its value from run to run. `_value` is the host's, for all replicas."""

    _spread = Spread()
    _home: tuple[RemoteBuffer, int] | None = None
    """The row that it lives in, if it is remote."""


class Constant(_Stored):
    """A tensor that never changes."""


def constant(data: Any, dtype: dtypes.dtype | None = None, name: str | None = None) -> Constant:
    """A tensor of the current graph that is always `data`."""
    return Constant(dtypes.host_data(data, dtype), name or "c")


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Sequence[int] | None = None,
) -> Tensor:
    """Appends an input to the current graph."""
    graph = gcg()
    check(
        graph is not graph.ir.main_graph,
        "The main graph has no inputs. Use `ops.host_load` or `variable`.",
    )
    tensor = Tensor(graph, TensorSpec(shape, dtype, meta_shape or ()), name or "input")
    graph._inputs.append(tensor)
    if by_ref:
        graph._by_ref.add(tensor)
    return tensor


def graph_output(t: Tensor) -> None:
    """Appends an output to the current graph."""
    require_current(t)
    gcg()._outputs.append(t)


def require_current(*tensors: Tensor) -> None:
    graph = gcg()
    for t in tensors:
        check_type(t, Tensor, "`constant` makes one of host data.")
        if t not in graph:
            raise InvalidValueError(
                f"{t} is not in the current Graph ({graph.name}). "
                "A graph cannot capture tensors: pass this one in as an input."
            )


def as_tensor(operand: Operand, dtype: dtypes.dtype | None) -> Tensor:
    """Host data loses its fraction if `dtype` is an integer type, but may not wrap around."""
    if isinstance(operand, Tensor):
        return operand
    data = dtypes.as_array(operand)
    if dtype is not None and dtypes.numpy_type(dtype).kind in "iu":
        data = dtypes.converted(np.trunc(data) if data.dtype.kind == "f" else data, dtype)
    return constant(data, dtype)


def of_one_dtype(*operands: Operand) -> list[Tensor]:
    """Host data becomes a constant of the tensors' type."""
    kinds = list(dict.fromkeys(x.dtype for x in operands if isinstance(x, Tensor)))
    if len(kinds) > 1:
        raise InvalidTypeError(f"The operands mix {kinds[0]} and {kinds[1]}. Use `ops.cast`.")
    return [as_tensor(x, kinds[0] if kinds else None) for x in operands]
