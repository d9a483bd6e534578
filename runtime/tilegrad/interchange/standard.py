"""Turns our graphs into models that any ONNX runtime can load."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir.passes.common import NameFixPass

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.graph.nodes import IR_VERSION


def as_model(graph: ir.Graph) -> onnx.ModelProto:
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="tilegrad")
    NameFixPass()(model)  # a file's own names may be like those that nodes are given
    return ir.serde.serialize_model(model)


def with_stored_inputs(
    model: onnx.ModelProto, values: Mapping[str, NDArray]
) -> tuple[onnx.ModelProto, dict[str, NDArray]]:
    """Drops the inputs that have `values`, and gives all that must be the model's initializers."""
    graph = model.graph
    stored = {x.name: values[x.name] for x in graph.input if x.name in values}
    kept = [x for x in graph.input if x.name not in stored]
    del graph.input[:]
    graph.input.extend(kept)
    return model, stored | {x.name: numpy_helper.to_array(x) for x in graph.initializer}


def draw_random_state(model: onnx.ModelProto, name: str) -> None:
    """For a model without state: each run draws its own seed, in the place of that input."""
    graph = model.graph
    for x in [x for x in graph.input if x.name == name]:
        graph.input.remove(x)
        draw = helper.make_node("RandomUniform", [], [f"{name}.drawn"], shape=[2], high=2.0**24)
        graph.node.insert(
            0, helper.make_node("Cast", draw.output, [name], to=onnx.TensorProto.INT64)
        )
        graph.node.insert(0, draw)
