"""Rewrites what a back end has no kernel for into what it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.dtypes import DType
from tilegrad_compiler.core.values import Step, Value, apply
from tilegrad_compiler.errors import unsupported_operators
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

HasKernel = Callable[[Step], bool]

_WIDER: dict[DType, tuple[DType, ...]] = {
    dtypes.INT32: (dtypes.INT64, dtypes.FLOAT64),
    dtypes.UINT16: (dtypes.INT32, dtypes.INT64),
    dtypes.UINT32: (dtypes.INT64,),
    **dict.fromkeys(
        (dtypes.BOOL, dtypes.UINT8, dtypes.INT8, dtypes.INT16),
        (dtypes.INT32, dtypes.INT64, dtypes.FLOAT32),
    ),
}
"""Floats hold each of these integers, but not their sums: an expansion is better than that."""


def legalize(graph: ir.Graph, has_kernel: HasKernel) -> None:
    """Computes in a wider type or expands, until only supported nodes are left."""
    missing: dict[str, str] = {}

    def make_legal(step: Step) -> Replacement:
        if not step.operator.widens or has_kernel(step):  # loops and host calls take any type
            return None
        if widening := widening_of(step, has_kernel):
            return _computed_as(step, *widening)
        if step.operator.expansion:
            return step.operator.expand(step.inputs, step.attributes)
        types = ", ".join(x.dtype.name for x in step.inputs if x is not None)
        missing.setdefault(f"{step.operator.name} on {types}", str(step.origin))
        return None

    rewrite(graph, make_legal)
    if missing:
        raise unsupported_operators(missing)


def widening_of(step: Step, has_kernel: HasKernel) -> tuple[DType, DType] | None:
    """One of its types, and a wider one that it can be computed in."""
    for narrow in dict.fromkeys(x.dtype for x in reversed(step.inputs) if x is not None):
        if narrow in dtypes.HALVES:
            return narrow, dtypes.FLOAT32
        for wide in _WIDER.get(narrow, ()):
            would_round = wide in dtypes.FLOATS and step.operator.expansion
            if not would_round and has_kernel(_retyped(step, narrow, wide)):
                return narrow, wide
    return None


def _is_condition(step: Step, position: int) -> bool:
    return step.operator.name == "Where" and position == 0


def _retyped(step: Step, narrow: DType, wide: DType) -> Step:
    inputs = [
        Value(x.shape, wide) if x and x.dtype == narrow and not _is_condition(step, i) else x
        for i, x in enumerate(step.inputs)
    ]
    return step._replace(inputs=inputs)


def _computed_as(step: Step, narrow: DType, wide: DType) -> Sequence[Value]:
    pairs = zip(step.inputs, _retyped(step, narrow, wide).inputs, strict=True)
    inputs = [x.cast(like.dtype) if x and like else None for x, like in pairs]
    results = apply(step.operator.name, *inputs, **step.attributes)
    return [y.cast(like.dtype) for y, like in zip(results, step.outputs, strict=True)]
