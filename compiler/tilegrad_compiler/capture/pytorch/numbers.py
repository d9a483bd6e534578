"""What is inside PyTorch's `SymInt`, `SymFloat` and `SymBool` while tilegrad traces.

PyTorch calls these methods by name, from Python and from C++. An integer is one of our sizes, a
float is a scalar of the graph, and a truth is a question that has not yet been asked.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partialmethod
from typing import Any, NamedTuple

import torch

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.freedom import Layout, dense_order
from tilegrad_compiler.capture.origins import LIBRARIES
from tilegrad_compiler.capture.python.messages import is_in_a_message
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.recorder import Recorder
from tilegrad_compiler.capture.trees import Opaque
from tilegrad_compiler.core import symbols
from tilegrad_compiler.core.dtypes import FLOAT64, INT64
from tilegrad_compiler.core.shapes import Dim, Symbol, fixed
from tilegrad_compiler.core.symbols import Relation, example, known, settled
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.errors import Error

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def sym_int(dim: Dim) -> Any:
    return torch.SymInt(Integer(dim)) if isinstance(dim := settled(dim), Symbol) else dim


def dim_of(size: Any) -> Dim:
    dim: Dim = settled(size.node.dim) if isinstance(size, torch.SymInt) else size
    return dim


def with_plain_numbers(node: Any, kinds: tuple[type, ...] = SYMBOLIC) -> Any:
    return private.tree_map_only(kinds, lambda x: x.node.plain(), node)


def recording() -> Recorder:
    if (recorder := active_recorder.get()) is None:
        raise Error("A size from an earlier trace was used. Don't keep values of `forward`.")
    return recorder


class _Questions:
    """In the place of PyTorch's `ShapeEnv`, for its helpers such as `guard_or_false`."""

    def evaluate_sym_node(self, node: Truth, fallback_value: bool, **_: Any) -> bool:
        return node.unless_known(fallback_value)

    def _maybe_evaluate_static(self, node: Truth) -> bool | None:
        return node.ask(known)


class Node(Opaque):
    shape_env, _hint = _Questions(), None
    is_number = is_Boolean = is_Symbol = False  # as of a sympy expression, which `expr` is to be
    args, free_symbols = (), frozenset[Any]()
    expr = property(lambda self: self)

    def is_int(self) -> bool:
        return isinstance(self, Integer)

    def is_float(self) -> bool:
        return isinstance(self, Real)

    def is_bool(self) -> bool:
        return isinstance(self, Truth)

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def has_hint(self) -> bool:
        """Or PyTorch would assume what the example says even where it need not."""
        return False

    def clone(self) -> Node:
        return self

    def wrap_int(self, number: int) -> Integer:
        return Integer(number)

    def wrap_float(self, number: float) -> Real:
        return Real.of(number)

    def wrap_bool(self, truth: bool) -> Truth:
        return Truth.of(truth)

    def plain(self) -> Any:
        """The Python number, which is then assumed."""
        raise NotImplementedError

    def value(self) -> Value:
        return constant(self.plain())

    def guard_int(self, *_: Any) -> Any:
        return self.plain()

    guard_float = guard_bool = guard_size_oblivious = expect_true = int_ = guard_int

    def bool_(self) -> bool:
        return bool(self.plain())

    def _graph_repr(self) -> Any:
        """The model's own text can be a key, so that assumes the number. A message does not."""
        caller = (frame := sys._getframe(1)).f_back
        if not active_recorder.get():
            return "<a number of an earlier trace>"
        is_own = frame.f_code.co_name == "__repr__" and caller and is_models(caller)
        if is_own and caller and not is_in_a_message(caller):
            return repr(self.plain())
        return repr(example(self.dim)) if isinstance(self, Integer) else "<a computed number>"

    str = _graph_repr


class Truth(Node):
    def __init__(
        self, ask: Callable[[Callable[[Dim, Relation], bool | None]], bool | None]
    ) -> None:
        self.ask = ask
        """Gives the answer, or None, by a way to answer for one difference."""

    @staticmethod
    def of(truth: bool) -> Truth:
        return Truth(lambda _: truth)

    def plain(self) -> bool:
        return bool(self.ask(symbols.decide))

    def is_constant(self) -> bool:
        return self.ask(known) is not None

    def statically_known_true(self, *_: Any) -> bool:
        return self.ask(known) is True

    def unless_known(self, default: bool, *_: Any) -> bool:
        """PyTorch's code for the `default` is right in both cases, or goes on to assert."""
        if (answer := self.ask(known)) is not None:
            return answer
        return default if self.ask(_in_general) in (default, None) else self.plain()

    guard_or_false = partialmethod(unless_known, False)
    guard_or_true = partialmethod(unless_known, True)

    def sym_not(self) -> Truth:
        return Truth(lambda how: None if (answer := self.ask(how)) is None else not answer)

    def sym_and(self, other: Truth) -> Truth:
        def ask(how: Any) -> bool | None:
            if other.ask(known) is False or (first := self.ask(how)) is False:
                return False
            return (second := other.ask(how)) and first and second

        return Truth(ask)

    def sym_or(self, other: Truth) -> Truth:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    def sym_ite(self, then: Node, otherwise: Node) -> Node:
        return then if self.plain() else otherwise

    def eq(self, other: Truth) -> Truth:
        return Truth.of(self.plain() == other.plain())


def _in_general(difference: Dim, relation: Relation) -> bool | None:
    """The example's answer, unless that may be due to data or to a size of 1."""
    if (answer := known(difference, relation)) is not None or not isinstance(difference, Symbol):
        return answer
    if any(x.is_data or example(Symbol({(x,): 1})) < 2 for x in difference.unknowns):
        return None
    return symbols.holds(example(difference), relation)


def _is_asked_by_the_model() -> bool:
    """Its comparisons give real booleans, as `is` and PyTorch's own flags need."""
    magic = sys._getframe(2)
    if not (magic.f_code.co_name.endswith("magic_impl") and (caller := magic.f_back)):
        return False
    return is_models(caller.f_back if caller.f_code is torch.SymInt.__bool__.__code__ else caller)


def is_models(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES


def _comparison(sign: int, offset: int, relation: Relation) -> Callable[..., Truth]:
    def compare(self: Integer, other: Integer) -> Truth:
        difference = (self.dim - other.dim) * sign + offset
        truth = Truth(lambda how: how(difference, relation))
        if not _is_asked_by_the_model():
            return truth
        recording().builder.assumptions.note_unless_empty(difference, relation)
        return Truth.of(truth.plain())

    return compare


def _exactly(operation: Callable[..., Dim]) -> Callable[..., Integer]:
    return lambda *nodes: Integer(operation(*(x.dim for x in nodes)))


def _on_numbers(operation: Callable[..., int]) -> Callable[..., Integer]:
    return lambda *nodes: Integer(operation(*(x.plain() for x in nodes)))


def _divisor(dim: Dim) -> Dim:
    if not dim:
        raise ZeroDivisionError("division by zero")
    return dim


def _is_laid_out(wanted: Callable[[int], Sequence[int] | None]) -> Callable[..., Truth]:
    """Only if it is for all sizes. Otherwise PyTorch copies, which `Copies` allows for."""

    def ask(_: Integer, sizes: Sequence[Integer], strides: Sequence[Integer]) -> Truth:
        shape = tuple(x.dim for x in sizes)
        order = dense_order(Layout(shape, tuple(x.dim for x in strides)))
        if order is None or (axes := wanted(len(shape))) is None:
            return Truth.of(order is not None)
        found, asked = ([axis for axis in x if shape[axis] != 1] for x in (order, axes))
        return Truth.of(len(axes) == len(shape) and found == asked)

    return ask


def _channels_last(rank: int) -> Callable[[int], Sequence[int]]:
    return lambda ndim: [1, *range(ndim - 1, 1, -1), 0] if ndim == rank else []


class Integer(Node):
    def __init__(self, dim: Dim) -> None:
        self.dim = dim

    def plain(self) -> int:
        return fixed(self.dim)

    def value(self) -> Value:
        return constant(self.dim, INT64)

    def maybe_as_int(self) -> int | None:
        return None if isinstance(dim := settled(self.dim), Symbol) else dim

    def is_constant(self) -> bool:
        return self.maybe_as_int() is not None

    add, sub, mul = _exactly(operator.add), _exactly(operator.sub), _exactly(operator.mul)
    neg, abs, pos = _exactly(operator.neg), _exactly(operator.abs), _exactly(lambda a: a)
    floor = ceil = trunc = sym_int = pos
    floordiv = int_floordiv = _exactly(lambda a, b: a // _divisor(b))
    mod = _exactly(lambda a, b: a % _divisor(b))
    pow = pow_by_natural = _exactly(lambda a, b: a ** fixed(b))
    lshift = _exactly(lambda a, b: a * 2 ** fixed(b))
    rshift = _exactly(lambda a, b: a // 2 ** fixed(b))
    sym_min = _exactly(min)
    bitwise_and, bitwise_or = _on_numbers(operator.and_), _on_numbers(operator.or_)
    bitwise_xor = _on_numbers(operator.xor)
    eq, ne = _comparison(1, 0, "=="), _comparison(1, 0, "!=")
    ge, gt = _comparison(1, 0, ">="), _comparison(1, -1, ">=")
    le, lt = _comparison(-1, 0, ">="), _comparison(-1, -1, ">=")
    is_contiguous = _is_laid_out(lambda rank: range(rank - 1, -1, -1))
    is_channels_last_contiguous_2d = _is_laid_out(_channels_last(4))
    is_channels_last_contiguous_3d = _is_laid_out(_channels_last(5))
    is_non_overlapping_and_dense = _is_laid_out(lambda rank: None)

    def is_channels_last_strides_2d(self, *layout: Any) -> Truth:
        return self.is_channels_last_contiguous_2d(*layout).sym_and(
            self.is_contiguous(*layout).sym_not()
        )

    def is_channels_last_strides_3d(self, *layout: Any) -> Truth:
        return self.is_channels_last_contiguous_3d(*layout).sym_and(
            self.is_contiguous(*layout).sym_not()
        )

    def sym_max(self, other: Integer) -> Integer:
        """C++ keeps strides from 0 by this, which matters only in a tensor without elements."""
        is_for_a_stride = not sys._getframe(1).f_code.co_name.endswith("magic_impl")
        if is_for_a_stride and other.dim == 1 and known(self.dim, ">="):
            return self
        return Integer(max(self.dim, other.dim))

    def sym_sum(self, terms: Sequence[Integer]) -> Integer:
        return Integer(sum(x.dim for x in terms))

    def sym_float(self) -> Real:
        return Real(lambda: constant(self.dim, FLOAT64), _Ratio(self.dim, 1))

    def int_truediv(self, other: Integer) -> Real:
        return self.sym_float().float_truediv(other.sym_float())

    truediv = int_truediv


class _Ratio(NamedTuple):
    """Of a float that comes from sizes, so that rounding it gives a size again."""

    numerator: Dim
    denominator: int

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it."""
        return self.denominator.bit_count() == 1 and self.denominator <= 2**20


def _arithmetic(
    operation: Callable[[Value, Value], Value], on_ratios: Callable[..., _Ratio | None]
) -> Callable[[Real, Real], Real]:
    def apply(a: Real, b: Real) -> Real:
        is_exact = a.ratio and b.ratio and a.ratio.is_exact and b.ratio.is_exact
        ratio = on_ratios(*(a.ratio or ()), *(b.ratio or ())) if is_exact else None
        return Real(lambda: operation(a.value(), b.value()), ratio)

    return apply


def _real_comparison(compare: Callable[[Value, Value], Value], name: str) -> Callable[..., Truth]:
    def ask(a: Real, b: Real) -> Truth:
        if (ratio := a.sub(b).ratio) is not None:
            return Truth.of(getattr(Integer(ratio.numerator), name)(Integer(0)).plain())
        return Truth.of(recording().reader.truth(compare(a.value(), b.value())))

    return ask


def _elementwise(operation: Callable[[Value], Value]) -> Callable[[Real], Real]:
    return lambda x: Real(lambda: operation(x.value()))


class Real(Node):
    def __init__(self, value: Callable[[], Value], ratio: _Ratio | None = None) -> None:
        self._value, self.ratio = value, ratio
        self._made: tuple[object, Value] | None = None

    @staticmethod
    def of(number: float) -> Real:
        ratio = _Ratio(*Fraction(number).as_integer_ratio()) if abs(number) < 2**20 else None
        return Real(lambda: constant(number, FLOAT64), ratio)

    def value(self) -> Value:
        if not self._made or self._made[0] is not current_interpreter():
            self._made = current_interpreter(), self._value()
        return self._made[1]

    def plain(self) -> float:
        if self.ratio:
            return fixed(self.ratio.numerator) / self.ratio.denominator
        return float(recording().reader.elements(self.value()))

    def bool_(self) -> bool:
        return self.ne(Real.of(0)).plain()

    add = _arithmetic(operator.add, lambda a, p, b, q: _Ratio(a * q + b * p, p * q))
    sub = _arithmetic(operator.sub, lambda a, p, b, q: _Ratio(a * q - b * p, p * q))
    mul = _arithmetic(operator.mul, lambda a, p, b, q: _Ratio(a * b, p * q))
    _divided = _arithmetic(
        operator.truediv,
        lambda a, p, b, q: _Ratio(a * q, p * b) if isinstance(b, int) and b > 0 else None,
    )
    pow = float_pow = _arithmetic(lambda a, b: op.Pow(a, b), lambda *_: None)
    abs, sym_sqrt = _elementwise(lambda x: op.Abs(x)), _elementwise(lambda x: op.Sqrt(x))
    eq = _real_comparison(lambda a, b: op.Equal(a, b), "eq")
    ne = _real_comparison(lambda a, b: ~op.Equal(a, b), "ne")
    lt, le = _real_comparison(operator.lt, "lt"), _real_comparison(operator.le, "le")
    gt, ge = _real_comparison(operator.gt, "gt"), _real_comparison(operator.ge, "ge")

    def float_truediv(self, other: Real) -> Real:
        if (reader := recording().reader).is_in_update and not other.ratio:
            reader.presume(~op.Equal(other.value(), 0), "float division by zero")
        elif not other.bool_():
            raise ZeroDivisionError("float division by zero")
        return self._divided(other)

    truediv = float_truediv

    def neg(self) -> Real:
        return self.mul(Real.of(-1))

    def pos(self) -> Real:
        return self

    sym_float = pos

    def sym_max(self, other: Real) -> Real:
        return other if other.gt(self).plain() else self

    def sym_min(self, other: Real) -> Real:
        return other if other.lt(self).plain() else self

    def floor(self) -> Integer:
        if self.ratio:
            return Integer(self.ratio.numerator // self.ratio.denominator)
        return integer_of(op.Floor(self.value()))

    def ceil(self) -> Integer:
        return (
            self.neg().floor().neg()
            if self.ratio is None
            else Integer(-(-self.ratio.numerator // self.ratio.denominator))
        )

    def trunc(self) -> Integer:
        return self.floor() if self.ge(Real.of(0)).plain() else self.ceil()

    sym_int = trunc

    def round(self, digits: int | None = None) -> Node:
        if digits is None:
            return integer_of(op.Round(self.value()))
        return Real.of(round(self.plain(), digits))


def integer_of(value: Value) -> Integer:
    low = 0 if value.dtype.kind == "u" else -math.inf
    return Integer(current_interpreter().symbol_for(value.cast(INT64), low))
