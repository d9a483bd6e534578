"""Asks whether onnxruntime has a kernel by loading a node.

Listing the kernels is quicker, but starts every provider, and crashes the OpenVINO build.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad.backends.sessions import CPU, Session, session_options
from tilegrad_compiler.core.dtypes import INT64, DType
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.graph.nodes import IR_VERSION, OPSET

_REQUIRED: dict[str, dict[str, Any]] = {
    "AveragePool": {"kernel_shape": [1]},
    "Cast": {"to": onnx.TensorProto.FLOAT},
    "Concat": {"axis": 0},
    "Mod": {"fmod": 1},
}


def can_list_kernels() -> bool:
    plain = {"CPUExecutionProvider", "AzureExecutionProvider"}
    return plain.issuperset(onnxruntime.get_available_providers())


def takes(provider: str, step: Step) -> bool:
    types = [x and x.dtype for x in step.inputs]
    for position in step.operator.static_inputs:
        types.insert(position, INT64)
    return loads(step.operator.name, tuple(types), provider)


@cache
def loads(name: str, types: tuple[DType | None, ...], provider: str = CPU) -> bool:
    given = {
        f"x{i}": helper.np_dtype_to_tensor_dtype(t) for i, t in enumerate(types) if t is not None
    }
    inputs = [f"x{i}" * (f"x{i}" in given) for i in range(len(types))]
    outputs = [f"y{i}" for i in range(onnx.defs.get_schema(name, OPSET).min_output)]
    graph = helper.make_graph(
        [helper.make_node(name, inputs, outputs, **_REQUIRED.get(name, {}))],
        "probe",
        [helper.make_tensor_value_info(key, code, None) for key, code in given.items()],
        [onnx.ValueInfoProto(name=key) for key in outputs],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    options = session_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = Session(model.SerializeToString(), options, [provider])
    except (ort.NotImplemented, ort.InvalidGraph):
        return False
    return all(part.ep_name == provider for part in session.get_provider_graph_assignment_info())
