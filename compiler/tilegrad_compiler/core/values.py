"""Values, and the `op` namespace that applies operators to them.

`op.Add(a, b)` means whatever the current interpreter makes of it. The default one computes with
numpy; a graph builder appends a node. So a rule is written once and serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

import numpy as np

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.dtypes import DType, NDArray
from tilegrad_compiler.core.shapes import Dim, Shape, Symbol, has_symbols, numel
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.interrupts import Scoped


class Value:
    """An immutable tensor, of which rules see the shape and element type alone."""

    __slots__ = ("dtype", "shape")
    __array_ufunc__ = None  # makes `array * value` call our `__rmul__`

    def __init__(self, shape: Sequence[Dim], dtype: DType) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return numel(self.shape)

    def reshape(self, *shape: Dim) -> Value:
        return self if shape == self.shape else op.Reshape(self, shape=shape)

    def expand(self, *shape: Dim) -> Value:
        return self if shape == self.shape else op.Expand(self, shape=shape)

    def permute(self, *axes: int) -> Value:
        return self if axes == tuple(range(self.ndim)) else op.Transpose(self, perm=axes)

    def swap(self, first: int, second: int) -> Value:
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(*axes)

    def cast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else op.Cast(self, to=dtype)

    def sum(self, axes: Sequence[int], keepdims: bool = True) -> Value:
        return op.ReduceSum(self, axes=tuple(axes), keepdims=keepdims) if axes else self

    def mean(self, axes: Sequence[int], keepdims: bool = True) -> Value:
        total = self.cast(dtypes.widened(self.dtype)).sum(axes, keepdims)
        return (total / numel(self.shape[axis] for axis in axes)).cast(self.dtype)

    def __add__(self, other: Operand) -> Value:
        return op.Add(self, other)

    def __sub__(self, other: Operand) -> Value:
        return op.Sub(self, other)

    def __rsub__(self, other: Operand) -> Value:
        return op.Sub(other, self)

    def __mul__(self, other: Operand) -> Value:
        return op.Mul(self, other)

    def __truediv__(self, other: Operand) -> Value:
        return op.Div(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return op.Div(other, self)

    def __neg__(self) -> Value:
        return op.Neg(self)

    def __matmul__(self, other: Value) -> Value:
        return op.MatMul(self, other)

    def __lt__(self, other: Operand) -> Value:
        return op.Less(self, other)

    def __le__(self, other: Operand) -> Value:
        return op.LessOrEqual(self, other)

    def __gt__(self, other: Operand) -> Value:
        return op.Less(other, self)

    def __ge__(self, other: Operand) -> Value:
        return op.LessOrEqual(other, self)

    def __and__(self, other: Operand) -> Value:
        return (op.And if self.dtype == dtypes.BOOL else op.BitwiseAnd)(self, other)

    def __or__(self, other: Operand) -> Value:
        return (op.Or if self.dtype == dtypes.BOOL else op.BitwiseOr)(self, other)

    def __xor__(self, other: Operand) -> Value:
        return (op.Xor if self.dtype == dtypes.BOOL else op.BitwiseXor)(self, other)

    def __invert__(self) -> Value:
        return (op.Not if self.dtype == dtypes.BOOL else op.BitwiseNot)(self)

    __radd__ = __add__
    __rmul__ = __mul__


class Array(Value):
    """A value whose elements are known."""

    __slots__ = ("data",)

    def __init__(self, data: NDArray) -> None:
        self.shape, self.dtype, self.data = data.shape, data.dtype, data


class RunTimeFloat:
    """A Python float that a step computes. Any use but as an operand is a TypeError."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __bool__(self) -> NoReturn:
        raise TypeError("This number is not known until the step runs.")

    def __eq__(self, other: object) -> bool:
        return bool(self)


Operand: TypeAlias = Value | NDArray | float | Symbol | RunTimeFloat
Inputs: TypeAlias = Sequence[Value | None]
Attributes: TypeAlias = Mapping[str, Any]
Thunks: TypeAlias = Sequence[Callable[[], Value | None] | None]


@dataclass(eq=False)
class Operator:
    """One row of the operator table. `operators.table` says how rows are written."""

    name: str
    infer: Callable[..., Value | Sequence[Value]] | None = None
    kernel: Callable[..., Any] | None = None
    expansion: Callable[..., Value | Sequence[Value]] | None = None
    gradient: Callable[..., Thunks] | None = None
    static_inputs: Mapping[int, str] = field(default_factory=dict)
    """Attributes that ONNX wants as inputs, by position."""
    fixed_attributes: Attributes = field(default_factory=dict)
    """ONNX attributes that always have the same value here."""
    is_standard: bool = False
    widens: bool = True
    """Whether 16-bit floats may be computed as float32."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles name the table's row."""
        return _operator_named, (self.name,)

    def expand(self, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        assert self.expansion
        return _sequence(self.expansion(*inputs, **attributes))

    def output_types(self, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        if self.infer is None:
            with interpreting(TYPES_ONLY):
                return self.expand(inputs, attributes)
        try:
            return _sequence(self.infer(*inputs, **attributes))
        except Error as error:
            operands = [*map(repr, inputs), *(f"{k}={v}" for k, v in attributes.items())]
            raise type(error)(f"{self.name}({', '.join(operands)}): {error.message}") from None


def no_gradient(*_: Any, **__: Any) -> Thunks:
    """The rule of an operator that no gradient passes through."""
    return ()


def _operator_named(name: str) -> Operator:
    return OPERATORS[name]


class Placement(NamedTuple):
    """The user's block that a step is in, and where the execution strategy puts that."""

    block: str = ""
    ipu: int = 0
    stage: int = 0
    """The pipeline stage, or in phased execution the phase."""


class Origin(NamedTuple):
    """Where a step comes from: the module's path, the user's line, and the part of training."""

    module: str = ""
    source: str = ""
    phase: str = "forward"
    complaint: str = ""
    """What it means if the step fails."""
    placement: Placement = Placement()
    hints: tuple[tuple[str, Any], ...] = ()
    """Advice for a back end, by name, such as `available_memory`."""
    is_deliberate: bool = False
    """The step repeats or copies on purpose, so no pass merges it or simplifies it away."""

    def __str__(self) -> str:
        return f"{self.source} (in {self.module})" if self.module else self.source


SIZE = "size"
"""The hint of an Identity whose result is an unknown size. Its value is the unknown's name."""


def size_named_by(origin: Origin) -> str | None:
    return dict(origin.hints).get(SIZE) if origin.is_deliberate else None


class Step(NamedTuple):
    """One application of an operator."""

    operator: Operator
    inputs: Inputs
    attributes: Attributes
    outputs: Sequence[Value]
    origin: Origin = Origin()

    @property
    def is_symbolic(self) -> bool:
        """Whether its settings depend on sizes, so that constant operands give no constant."""
        return any(map(has_symbols, self.attributes.values()))


OPERATORS: dict[str, Operator] = {}


class Interpreter:
    """Gives meaning to `op`. This one computes with the numpy kernels."""

    default_float: DType = dtypes.FLOAT32
    origin = Origin()

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        if operator.kernel is None:
            with interpreting(NUMPY):
                outputs = in_full_precision(operator, inputs, attributes, operator.expand)
            return [Array(_elements(y)) for y in outputs]  # new values, even if passed through
        types = operator.output_types(inputs, attributes)
        arrays = [x and (_widened if operator.widens else _elements)(x) for x in inputs]
        with np.errstate(all="ignore"):
            results = operator.kernel(*arrays, **attributes)
            results = results if isinstance(results, tuple) else (results,)
            return [Array(np.asarray(r, t.dtype)) for r, t in zip(results, types, strict=True)]

    @contextmanager
    def attributing(self, origin: Origin) -> Iterator[None]:
        """Gives the next steps an origin, unless that says nothing."""
        outer = self.origin
        self.origin = outer if origin == Origin() else origin
        try:
            yield
        finally:
            self.origin = outer

    def known(self, value: Value) -> NDArray | None:
        """The elements of a value, unless they depend on run-time inputs."""
        return value.data if isinstance(value, Array) else None

    def size_of(self, symbol: Symbol) -> Value:
        """The run-time value of a symbol, as an int64 scalar."""
        raise Error(f"The size {symbol} has no value outside a graph.")

    def symbol_for(self, number: Value, low: float = 0) -> Dim:
        """An int64 scalar that is at least `low`, as a size."""
        if (data := self.known(number)) is None:
            raise UnsupportedError("a size that depends on the data, inside a loop or a branch")
        return int(data)

    def random_stream(self) -> tuple[Value, int]:
        """The generator's state, and a stream number that no other draw from it has."""
        raise Error("Random numbers cannot be drawn here.")


class _TypesOnly(Interpreter):
    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        return operator.output_types(inputs, attributes)

    def size_of(self, symbol: Symbol) -> Value:
        return Value((), dtypes.INT64)


NUMPY, TYPES_ONLY = Interpreter(), _TypesOnly()
_current = Scoped(NUMPY)
current_interpreter, interpreting = _current.get, _current.using


def in_full_precision(
    operator: Operator,
    inputs: Inputs,
    attributes: Attributes,
    compute: Callable[[Inputs, Attributes], Sequence[Value]],
) -> Sequence[Value]:
    """Computes 16-bit floats as float32 and rounds once at the end, as PyTorch does."""
    if not (operator.widens and any(x and x.dtype in dtypes.HALVES for x in inputs)):
        return compute(inputs, attributes)
    wide = [None if x is None else x.cast(dtypes.widened(x.dtype)) for x in inputs]
    types = operator.output_types(inputs, attributes)
    return [y.cast(t.dtype) for y, t in zip(compute(wide, attributes), types, strict=True)]


def constant(data: Any, dtype: DType | None = None) -> Value:
    if isinstance(data, Symbol) and isinstance(data := settled(data), Symbol):
        return current_interpreter().size_of(data).cast(dtype or dtypes.INT64)
    if isinstance(data, RunTimeFloat):
        return data.value.cast(dtype or dtypes.FLOAT64)
    with np.errstate(over="ignore"):
        return Array(np.asarray(data).astype(dtype) if dtype else np.asarray(data))


def full(shape: Sequence[Dim], value: float | Symbol | RunTimeFloat, dtype: DType) -> Value:
    return constant(value, dtype).expand(*shape)


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


def _elements(x: Value) -> NDArray:
    assert isinstance(x, Array), "a traced value was used after its trace"
    return x.data


def _widened(x: Value) -> NDArray:
    return _elements(x).astype(np.float32) if x.dtype in dtypes.HALVES else _elements(x)


def _sequence(results: Value | Sequence[Value]) -> Sequence[Value]:
    return (results,) if isinstance(results, Value) else results


def apply(name: str, *operands: Operand | None, **attributes: Any) -> Sequence[Value]:
    """Applies an operator and gives all its outputs. Numbers take the type of the last value."""
    inputs: list[Value | None] = []
    for x in operands:
        if isinstance(x, np.ndarray):
            x = Array(x)
        elif not (x is None or isinstance(x, Value)):
            x = constant(x, next(v.dtype for v in reversed(operands) if isinstance(v, Value)))
        inputs.append(x)
    return current_interpreter().apply(OPERATORS[name], inputs, attributes)


class _Application(Protocol):
    def __call__(self, *operands: Operand | None, **attributes: Any) -> Value: ...


class _Namespace:
    """`op.Name(...)` applies an operator and gives its first output."""

    def __getattr__(self, name: str) -> _Application:
        def first_output(*operands: Operand | None, **attributes: Any) -> Value:
            return apply(name, *operands, **attributes)[0]

        if name not in OPERATORS:
            raise AttributeError(name)
        setattr(self, name, first_output)
        return first_output


op = _Namespace()
