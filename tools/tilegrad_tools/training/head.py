"""Puts pooling and a new linear layer on a model that gives embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tilegrad import Error
from tilegrad_compiler.capture.onnx_files.file import OnnxFile
from tilegrad_compiler.core.dtypes import FLOAT32, NDArray
from tilegrad_compiler.memory import require_memory
from tilegrad_tools.training.prediction import output_of

_ENDINGS = ("Identity", "ZipMap", "Softmax", "LogSoftmax", "Sigmoid")


def features_of(file: OnnxFile, wanted: str | None) -> str:
    """Any value that is `wanted`, or else the output, from before a last softmax or sigmoid."""
    makers = {name: node for node in file.model.graph.node for name in node.output}
    if wanted and wanted in makers and wanted not in file.outputs:
        return wanted
    name = output_of(file, wanted)
    while (node := makers.pop(name, None)) and node.op_type in _ENDINGS:
        name = node.input[0]
    return name


def add(file: OnnxFile, features: str, shape: Sequence[int], width: int, seed: int) -> str:
    """`shape` is that of `features`. Gives a word on the pooling. The nodes suit every opset."""
    if not 2 <= len(shape) <= 5:
        raise Error(f"--head needs features for each sample, but '{features}' is {list(shape)}.")
    taken, prefix = {*file.sources, *(y for node in file.nodes for y in node.output)}, "head"
    while any(name.startswith((f"{prefix}.", f"/{prefix}/")) for name in taken):
        prefix = f"new_{prefix}"
    nodes, tensors = list[onnx.NodeProto](), dict[str, NDArray]()

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"/{prefix}/{kind}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def tensor(name: str, x: NDArray) -> str:
        tensors[f"{prefix}.{name}"] = x
        return f"{prefix}.{name}"

    x = node("Cast", features, to=onnx.TensorProto.FLOAT)
    masks = [k for k in file.inputs if "mask" in k.lower() and file.input_type(k).ndim == 2]
    pooling = "the mean of " if len(shape) > 2 else ""
    x = node("Transpose", x, perm=[0, 2, 1]) if len(shape) == 3 else x
    if len(shape) == 3 and masks:
        mask = node("Cast", masks[0], to=onnx.TensorProto.FLOAT)
        mask = node("Reshape", mask, tensor("mask_shape", np.array([0, 1, -1], np.int64)))
        share = node(
            "Add", node("GlobalAveragePool", mask), tensor("least", np.array(1e-12, FLOAT32))
        )
        x = node("Div", node("GlobalAveragePool", node("Mul", x, mask)), share)
        pooling = f"the mean, under '{masks[0]}', of "
    elif len(shape) > 2:
        x = node("GlobalAveragePool", x)
    count = shape[2 if len(shape) == 3 else 1]
    require_memory(width * count * 12, "The head")
    weight = np.random.default_rng(seed).uniform(-1, 1, (width, count)) / count**0.5
    operands = tensor("weight", weight.astype(FLOAT32)), tensor("bias", np.zeros(width, FLOAT32))
    node("Gemm", node("Flatten", x), *operands, transB=1)
    nodes[-1].output[0] = name = f"{prefix}.logits" if "logits" in taken else "logits"
    file.append(
        nodes, tensors, helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, width])
    )
    return f"{pooling}'{features}'"
