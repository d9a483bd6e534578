"""Edits to the nodes that are run. The model that is saved keeps the file's own."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper

from tilegrad_compiler.capture.onnx_files.meanings.table import TYPES
from tilegrad_compiler.capture.onnx_files.nodes import Nodes, all_nodes, attributes_of, domain_of
from tilegrad_compiler.core.dtypes import FLOATS, NDArray, widened

NARROW = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def join_quantising_pairs(nodes: Nodes, tensors: Mapping[str, NDArray]) -> None:
    """A gradient cannot cross the integers between the two, but can cross the pair."""
    makers = {node.output[0]: node for node in nodes if node.op_type == "QuantizeLinear"}
    for node in all_nodes(nodes):
        first = makers.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if first is None or {domain_of(first), domain_of(node)} - {"", "com.microsoft"}:
            continue
        steps, back = (
            {"axis": 1, "block_size": 0, "output_dtype": 0} | attributes_of(x)
            for x in (first, node)
        )
        zero = tensors.get([*first.input, ""][2])
        is_whole = zero is None or zero.dtype in TYPES - FLOATS
        if is_whole and steps.pop("saturate", 1) and steps == back and not back["output_dtype"]:
            node.input[:] = [*[*first.input, ""][:3], *node.input[1:]]
            node.domain, node.op_type = "tilegrad", "QuantizeDequantize"


def widen(nodes: Nodes) -> None:
    """Has them make float32 wherever they name a 16-bit float. A `Cast` still rounds."""
    for node in all_nodes(nodes):
        for a in node.attribute:
            if node.op_type == "Cast" and a.name == "to" and a.i in NARROW:
                node.domain = "tilegrad"
            elif a.name in ("dtype", "output_dtype") and a.i in NARROW:
                a.i = onnx.TensorProto.FLOAT
            elif a.t.data_type in NARROW:
                wide = widened(helper.tensor_dtype_to_np_dtype(a.t.data_type))
                a.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(a.t).astype(wide)))
