"""Comparisons, boolean and bitwise operators, and selection."""

from __future__ import annotations

import operator
from collections.abc import Callable

from tilegrad_compiler.core.dtypes import BOOL, FLOATS
from tilegrad_compiler.core.values import Value, full, op
from tilegrad_compiler.functions.promotion import Scalable, as_value, promoted
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.table import require

Binary = Callable[[Value, Value], Value]


def _on_promoted(name: str, body: Binary) -> None:
    function(name)(lambda a, b: body(*promoted(a, b)))


def _connective(name: str, body: Binary) -> None:
    _on_promoted(f"bitwise_{name}", body)
    function(f"logical_{name}")(lambda a, b: body(a.cast(BOOL), b.cast(BOOL)))


_on_promoted("eq", op.Equal)
_on_promoted("ne", lambda a, b: ~op.Equal(a, b))
_on_promoted("lt", operator.lt)
_on_promoted("le", operator.le)
_on_promoted("gt", operator.gt)
_on_promoted("ge", operator.ge)
_connective("and", operator.and_)
_connective("or", operator.or_)
_connective("xor", operator.xor)


@function()
def bitwise_not(x: Value) -> Value:
    return ~x


@function()
def logical_not(x: Value) -> Value:
    return ~x.cast(BOOL)


@function()
def isnan(x: Value) -> Value:
    return op.IsNaN(x) if x.dtype in FLOATS else full(x.shape, False, BOOL)


@function()
def isinf(x: Value) -> Value:
    return op.IsInf(x) if x.dtype in FLOATS else full(x.shape, False, BOOL)


@function()
def where(condition: Value, a: Scalable, b: Scalable) -> Value:
    return op.Where(condition.cast(BOOL), *promoted(a, b))


@function()
def masked_fill(x: Value, mask: Value, value: Scalable) -> Value:
    require(mask.dtype == BOOL, f"masked_fill needs a boolean mask, not {mask.dtype}.")
    return op.Where(mask, as_value(value, x.dtype), x)
