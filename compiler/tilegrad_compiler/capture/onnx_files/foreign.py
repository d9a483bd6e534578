"""Hands a node that has no rule to onnxruntime, as a call to the host without a gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tilegrad_compiler.capture.onnx_files.meanings.table import TYPES, Fixed
from tilegrad_compiler.capture.onnx_files.nodes import Opsets
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import Symbol, fixed_shape
from tilegrad_compiler.core.values import Value, current_interpreter
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.operators.host import HostFunction, call_host


def run_on_onnxruntime(
    node: onnx.NodeProto, inputs: Sequence[Any], opsets: Opsets, name: str, reason: str
) -> Sequence[Value | None]:
    """A trial run gives the results' shapes, and every later run is held to them."""
    given = {key: x for key, x in zip(node.input, inputs, strict=True) if x is not None}
    if not all(isinstance(x, Value) and not isinstance(x.size, Symbol) for x in given.values()):
        raise UnsupportedError(f"{reason} Without one, a node needs tensors of fixed shapes.")
    fed = {key: x for key, x in given.items() if not isinstance(x, Fixed)}
    outputs = [key for key in node.output if key]
    try:
        session = _session(_model(node, given, opsets).SerializeToString())
        trial = session.run(outputs, {key: _sample(x) for key, x in fed.items()})
    except Exception as error:  # onnxruntime's errors share no base
        cause = str(error).strip().splitlines()[0]
        raise UnsupportedError(f"{reason} onnxruntime cannot run it either: {cause}") from None
    if not all(isinstance(y, np.ndarray) and y.dtype in TYPES for y in trial):
        raise UnsupportedError(f"{reason} Its results are not tensors of a type that we have.")

    def run(*arrays: NDArray) -> Sequence[NDArray]:
        feed = {key: np.asarray(x, order="C") for key, x in zip(fed, arrays, strict=True)}
        return session.run(outputs, feed)  # type: ignore[no-any-return]

    function = HostFunction(f"The {name}", run, [Value(y.shape, y.dtype) for y in trial])
    results = call_host(function, *fed.values()) if fed else map(Fixed, trial)
    found = dict(zip(outputs, results, strict=True))
    return [found.get(key) for key in node.output]


def _sample(x: Value) -> NDArray:
    known = current_interpreter().known(x)
    return (
        np.zeros(fixed_shape(x.shape), x.dtype) if known is None else np.asarray(known, order="C")
    )


def _model(node: onnx.NodeProto, given: Mapping[str, Value], opsets: Opsets) -> onnx.ModelProto:
    graph = helper.make_graph([node], "node", [], [])
    graph.output.extend(onnx.ValueInfoProto(name=key) for key in node.output if key)
    for key, x in given.items():
        if isinstance(x, Fixed):
            graph.initializer.append(numpy_helper.from_array(x.data, key))
        else:
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(key, code, fixed_shape(x.shape)))
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


@lru_cache(maxsize=256)
def _session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
