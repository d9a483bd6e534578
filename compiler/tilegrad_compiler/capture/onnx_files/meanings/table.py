"""How the meaning of an ONNX operator is written.

A meaning takes the node's inputs by position and its attributes by name, with the defaults of the
file's opset. It may also name `opset`, `training`, `outputs` (their count), `readers`
(the operators that take its result) and `can_break` (whether a loop's condition may change).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import onnx

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.dtypes import DType
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.errors import UnsupportedError

Body = TypeVar("Body", bound=Callable[..., Any])

MEANINGS: dict[str, Callable[..., Any]] = {}
TYPES = frozenset({*dtypes.BY_NAME.values(), dtypes.UINT16, dtypes.UINT32})


class Fixed(Array):
    """A constant of the file. In eager code a weight is an `Array` too, but needs its gradient."""


class NoRule(UnsupportedError):
    """A form of an operator that its meaning does not cover."""


def meaning(*names: str) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        for name in names:
            assert name not in MEANINGS, name
            MEANINGS[name] = body
        return body

    return register


def covers(condition: object, form: str) -> None:
    if not condition:
        raise NoRule(f"There is no rule for {form}.")


def element_type(code: int) -> DType:
    covers(code and code in onnx.TensorProto.DataType.values(), f"the type number {code}")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    covers(dtype in TYPES, f"the type {onnx.TensorProto.DataType.Name(code).lower()}")
    return dtype
