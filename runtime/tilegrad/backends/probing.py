"""Asks whether onnxruntime has a CPU kernel by loading a node.

Listing the kernels is quicker, but starts every provider, and crashes the OpenVINO build.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tilegrad_compiler.core.dtypes import DType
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


def loads(name: str, types: Sequence[DType | None]) -> bool:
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
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except (ort.NotImplemented, ort.InvalidGraph):
        return False
    return True
