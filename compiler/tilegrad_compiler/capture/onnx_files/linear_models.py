"""`LinearClassifier` and `LinearRegressor`, whose weights are attributes, as ordinary nodes."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegrad_compiler.capture.onnx_files.nodes import attributes_of, kind_of
from tilegrad_compiler.core.dtypes import NDArray

_ENDINGS = {b"NONE": "Identity", b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}


def is_covered(node: onnx.NodeProto) -> bool:
    """The others run on onnxruntime."""
    if kind_of(node) not in ("ai.onnx.ml.LinearClassifier", "ai.onnx.ml.LinearRegressor"):
        return False
    given, rows = attributes_of(node), _rows(node)
    return (
        given.get("post_transform", b"NONE") in _ENDINGS
        and "coefficients" in given
        and len(node.output) == 1 + (node.op_type == "LinearClassifier")
        and (rows > 1 or "post_transform" not in given or given["post_transform"] == b"NONE")
        and len(given.get("intercepts") or range(rows)) == rows > 0
    )


def stored_in(node: onnx.NodeProto) -> list[str]:
    return [key for key in ("coefficients", "intercepts") if attributes_of(node).get(key)]


def _rows(node: onnx.NodeProto) -> int:
    given = attributes_of(node)
    labels = given.get("classlabels_ints") or given.get("classlabels_strings") or ()
    return int(given.get("targets", 1)) if node.op_type == "LinearRegressor" else len(labels)


def _is_mirrored(node: onnx.NodeProto) -> bool:
    """Two classes have one score and its negative. Trained apart, they would not add up to 1."""
    given = attributes_of(node)
    halves = (np.reshape(given[key], (2, -1)) for key in stored_in(node))
    is_binary = node.op_type == "LinearClassifier" and _rows(node) == 2
    return is_binary and all(np.array_equal(-first, second) for first, second in halves)


def read(node: onnx.NodeProto, key: str) -> NDArray:
    x = np.array(attributes_of(node)[key], np.float32)
    x = x.reshape(_rows(node), -1) if key == "coefficients" else x
    return x[1:] if _is_mirrored(node) else x


def write(node: onnx.NodeProto, key: str, x: NDArray) -> None:
    (attribute,) = (a for a in node.attribute if a.name == key)
    whole = x if x.size == len(attribute.floats) else np.concatenate([-x, x])
    attribute.floats[:] = whole.ravel().tolist()


def written_out(node: onnx.NodeProto, *weights: str) -> list[onnx.NodeProto]:
    given, nodes = attributes_of(node), list[onnx.NodeProto]()

    def add(kind: str, *inputs: str, to_be: str = "", **attributes: Any) -> str:
        output = to_be or f"{node.output[-1]}/{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], node.name, **attributes))
        return output

    x = add("Cast", node.input[0], to=onnx.TensorProto.FLOAT)
    scores = add("Gemm", x, *weights, transB=1)
    if _is_mirrored(node):
        scores = add("Concat", add("Neg", scores), scores, axis=1)
    add(_ENDINGS[given.get("post_transform", b"NONE")], scores, to_be=node.output[-1])
    if labels := given.get("classlabels_ints"):
        table = add("Constant", value=numpy_helper.from_array(np.array(labels, np.int64)))
        add("Gather", table, add("ArgMax", scores, axis=1, keepdims=0), to_be=node.output[0])
    return nodes
