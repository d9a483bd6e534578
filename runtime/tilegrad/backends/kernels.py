"""Which nodes onnxruntime has a kernel for."""

from __future__ import annotations

from functools import cache
from operator import ge

import onnx
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from tilegrad.backends import probing
from tilegrad_compiler.core.dtypes import BOOL, FLOAT32, HALVES, INT64, DType
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.graph.nodes import OPSET

# onnxruntime's approximation gives 0 below about -18, where a logarithm of it then overflows.
_INACCURATE = frozenset({"Sigmoid"})
_MOVES_ONLY = frozenset(
    {"Cast", "Identity", "Reshape", "Shape", "Transpose", "Concat", "Slice", "Gather"}
)


def has_standard_kernel(step: Step) -> bool:
    operator = step.operator
    if not operator.is_standard or operator.name in _INACCURATE:
        return False
    if operator.name == "ConvTranspose" and any(
        map(ge, step.attributes["output_padding"], step.attributes["strides"])
    ):
        return False  # PyTorch allows that with a dilation, and onnxruntime does not
    types = [x and x.dtype for x in step.inputs]
    if types[0] == BOOL and step.attributes.get("reduction", "none") != "none":
        return False  # registered, but refused when it runs
    # Where onnxruntime lacks float16 arithmetic it skips the rounding too, so we do the casts.
    if operator.name not in _MOVES_ONLY and not HALVES.isdisjoint(types):
        return False
    if len(set(types)) == 1 and types[0] in (FLOAT32, INT64) and _takes(operator.name, types[0]):
        return True
    for position in operator.static_inputs:
        types.insert(position, INT64)
    return _is_registered(operator.name, tuple(types))


@cache
def _takes(name: str, dtype: DType) -> bool:
    """The usual case, which spares loading ONNX's schemas: one type, for the parameter `T`."""
    kernels = _registry().get(name, ()) if probing.can_list_kernels() else ()
    return any(_spelled(dtype) in constraints.get("T", ()) for constraints in kernels)


def _spelled(dtype: DType) -> str:
    return f"tensor({ir.DataType.from_numpy(dtype).name.lower()})"


@cache
def _is_registered(name: str, types: tuple[DType | None, ...]) -> bool:
    if not probing.can_list_kernels():
        return probing.loads(name, types)
    formal = onnx.defs.get_schema(name, OPSET).inputs
    needed = [
        (formal[min(i, len(formal) - 1)].type_str, _spelled(t))
        for i, t in enumerate(types)
        if t is not None
    ]
    allowed = {parameter.type_str: parameter.types for parameter in formal}
    return all(t in allowed[key] for key, t in needed) and any(
        all(t in constraints.get(key, (t,)) for key, t in needed)
        for constraints in _registry().get(name, ())
    )


@cache
def _registry() -> dict[str, list[dict[str, list[str]]]]:
    registry: dict[str, list[dict[str, list[str]]]] = {}
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        is_ours = kernel.provider == "CPUExecutionProvider" and not kernel.domain
        if is_ours and first <= OPSET <= last:
            registry.setdefault(kernel.op_name, []).append(kernel.type_constraints)
    return registry
