"""The operators that kernels are generated for, and their arithmetic in CUDA's C++."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.dtypes import FLOATS, HALVES, INT64, DType
from tilegrad_compiler.core.values import Array, Operator, Step, Value, size_named_by
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.operators.table import same_type
from tilegrad_compiler.operators.windows import Windows

TYPES = {
    dtypes.BOOL: "bool",
    dtypes.UINT8: "unsigned char",
    dtypes.UINT16: "unsigned short",
    dtypes.UINT32: "unsigned",
    dtypes.INT8: "signed char",
    dtypes.INT16: "short",
    dtypes.INT32: "int",
    dtypes.INT64: "long long",
    dtypes.FLOAT16: "Float16",
    dtypes.BFLOAT16: "BFloat16",
    dtypes.FLOAT32: "float",
    dtypes.FLOAT64: "double",
}
FUNCTIONS = {
    name: f"{name.lower()}({{0}})"
    for name in "Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf".split()  # noqa: SIM905
} | {"Sigmoid": "1 / (1 + exp(-{0}))", "Pow": "pow({0}, {1})", "Mod": "fmod({0}, {1})"}
"""These take several times as long as the others."""
FORMULAS = FUNCTIONS | {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Neg": "-{0}",
    "Abs": "fabs({0})",
    "Sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "Sqrt": "sqrt({0})",
    "Floor": "floor({0})",
    "Ceil": "ceil({0})",
    "Round": "rint({0})",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Max": "Max()({0}, {1})",
    "Min": "Min()({0}, {1})",
    "Where": "{0} ? {1} : {2}",
    "Cast": "{0}",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "IsNaN": "{0} != {0}",
    "IsInf": "fabs({0}) == infinity()",
    "Not": "!{0}",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "{0} ^ {1}",
    "BitwiseNot": "~{0}",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
}
_OF_INTEGERS = {
    **dict.fromkeys(("Floor", "Ceil", "Round"), "{0}"),
    "Add": "Wrapping({0}) + {1}",
    "Sub": "Wrapping({0}) - {1}",
    "Mul": "Wrapping({0}) * {1}",
    "Neg": "-Wrapping({0})",
    "Abs": "{0} < 0 ? -Wrapping({0}) : {0}",
    "Mod": "{0} % {1}",
    "Pow": "integer_power({0}, {1})",
    "IsInf": "false",
}
REDUCTIONS = {"ReduceSum": "Sum", "ReduceProd": "Product", "ReduceMax": "Max", "ReduceMin": "Min"}
VIEWS = frozenset({"Identity", "Reshape"})
MOVES = VIEWS | {"Expand", "Transpose", "Slice", "Pad", "Concat", "Gather", "GatherElements"}
DRAWS = frozenset({"SeededUniform", "SeededDropout"})


def _winners(x: Value, *, limit: Any, **geometry: Any) -> Value:
    return Value((*x.shape[:2], *Windows(**geometry).counts(x.shape[2:])), INT64)


WINNERS = Operator("Winners", _winners, widens=False)
"""Where in its plane each window's largest element is."""
WINNINGS = Operator(
    "Winnings", lambda g, _, sizes, **__: Value((*g.shape[:2], *sizes), g.dtype), widens=False
)
"""For each element, the sum of `g` over the windows that it is the winner of."""
STORE = Operator("Store", same_type, widens=False)
"""Overwrites state with a value, if a last operand is true."""
_NAMES = {*FORMULAS, *REDUCTIONS, *MOVES, *DRAWS, "Shape", "Winners", "Winnings", "Store"}


def is_generated(step: Step) -> bool:
    if size_named_by(step.origin) or any(x and 0 in x.shape for x in (*step.inputs, *step.outputs)):
        return False
    return step.operator.name in _NAMES or _counts(step)


def _counts(step: Step) -> bool:
    """A running sum of ones is how positions are made."""
    if step.operator.name != "CumSum" or step.attributes["reverse"]:
        return False
    x: Any = step.inputs[0]
    while (maker := _maker(x)) and maker.op_type in ("Expand", "Reshape") and maker.inputs[0]:
        x = value_of(maker.inputs[0])
    return isinstance(x, Array) and bool((x.data == 1).all())


def _maker(x: Any) -> ir.Node | None:
    return None if isinstance(x, Array) else x.source.producer()


def data_of(step: Step) -> list[Value]:
    """The operands whose elements it reads."""
    skipped = step.operator.name in ("Shape", "CumSum", "SeededUniform")
    return list(filter(None, step.inputs[skipped:]))


def formula_of(step: Step) -> str:
    name, x = step.operator.name, step.inputs[0]
    assert x
    if name == "Cast" and x.dtype in FLOATS and step.outputs[0].dtype.kind in "iu":
        return "(long long){0}"  # so that narrow types wrap around
    return FORMULAS[name] if x.dtype in FLOATS else _OF_INTEGERS.get(name, FORMULAS[name])


def held_as(dtype: DType) -> str:
    return TYPES[dtypes.widened(dtype)]


def rounded(expression: str, dtype: DType) -> str:
    return f"{TYPES[dtype]}::rounded({expression})" if dtype in HALVES else expression


def literal(number: Any, dtype: DType) -> str:
    if dtype not in FLOATS:
        text = f"{int(number) % 2**64}ull"
    elif math.isfinite(number := float(number)):
        text = number.hex()
    else:
        text = "not_a_number()" if math.isnan(number) else "-" * (number < 0) + "infinity()"
    return f"(({held_as(dtype)})({text}))"
