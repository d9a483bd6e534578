"""Which nodes onnxruntime has a kernel for, found by loading one.

Its list of kernels is no help: asking for that starts every provider, and crashes OpenVINO's build.
"""

from __future__ import annotations

from functools import cache
from operator import ge
from typing import Any

import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad.backends.sessions import CPU, CUDA, open_session, require_provider, session_options
from tilegrad_compiler.core.dtypes import BFLOAT16, BOOL, HALVES, INT64, DType
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import OPSET, to_model

# onnxruntime's approximation gives 0 below about -18, where a logarithm of it then overflows.
_INACCURATE = frozenset({"Sigmoid"})
_MOVES_ONLY = frozenset(
    {"Cast", "Identity", "Reshape", "Shape", "Transpose", "Concat", "Slice", "Gather"}
)
_WITH_BFLOAT16 = 22
_REQUIRED: dict[str, dict[str, Any]] = {
    "AveragePool": {"kernel_shape": [1]},
    "Cast": {"to": ir.DataType.FLOAT},
    "Concat": {"axis": 0},
    "Mod": {"fmod": 1},
}


def has_standard_kernel(step: Step, provider: str = CPU) -> bool:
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
    # Where the CPU lacks float16 arithmetic it skips the rounding too, so we do the casts.
    if provider == CPU and operator.name not in _MOVES_ONLY and not HALVES.isdisjoint(types):
        return False
    for position in operator.static_inputs:
        types.insert(position, INT64)
    return loads(operator.name, tuple(types), len(step.outputs), provider, opset_for(provider))


@cache
def opset_for(provider: str) -> int:
    """Ours, or a later one with the same meanings that lets convolutions be in bfloat16."""
    is_better = provider == CUDA and loads("Conv", (BFLOAT16,) * 2, 1, provider, _WITH_BFLOAT16)
    return _WITH_BFLOAT16 if is_better else OPSET


@cache
def loads(
    name: str, types: tuple[DType | None, ...], results: int, provider: str, opset: int = OPSET
) -> bool:
    inputs = [
        None if t is None else ir.val(f"x{i}", ir.DataType.from_numpy(t))
        for i, t in enumerate(types)
    ]
    node = ir.node(name, inputs, _REQUIRED.get(name), num_outputs=results)
    graph = ir.Graph([*filter(None, inputs)], node.outputs, nodes=[node], opset_imports={"": opset})
    if provider != CPU:
        require_provider(provider)
    options = session_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = open_session(to_model(graph).SerializeToString(), options, [provider])
    except (ort.NotImplemented, ort.InvalidGraph):
        return False
    except ort.Fail as error:
        if "Provider type for" not in str(error):  # CUDA's words for a node that none takes
            raise Error(f"{provider} did not start: {error}") from None
        return False
    return all(part.ep_name == provider for part in session.get_provider_graph_assignment_info())
