"""Finds the output that is judged, and what its numbers are."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx

from tilegrad import Error, eager
from tilegrad_compiler.capture.onnx_files.file import OnnxFile
from tilegrad_compiler.capture.onnx_files.nodes import (
    LAYOUT,
    all_nodes,
    attributes_of,
    elements_read,
    needed_for,
)
from tilegrad_compiler.core.dtypes import FLOATS, NDArray

CLASSES = "classes"
"""The key of the model's metadata that has the labels of its classes, as a JSON list."""


class Prediction(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """For one sample."""
    kind: Literal["scores", "distribution", "probabilities"]
    """A distribution adds up to 1 along `axis`. Probabilities are each from 0 to 1."""
    axis: int | None
    logits: str | None
    """The value that a softmax or sigmoid makes it from, in the output's own layout."""


def example(
    model: eager.nn.OnnxModule, inputs: Sequence[NDArray], *names: str, **given: NDArray
) -> list[NDArray]:
    values = dict(zip(model.input_names, inputs, strict=True)) | given
    with eager.no_grad():
        results = model.eval().compute({k: np.array(x) for k, x in values.items()}, names)
    return [y.detach()._array for y in results]


def output_of(file: OnnxFile, wanted: str | None) -> str:
    """The first of floats, unless one is `wanted`."""
    if wanted and wanted not in file.outputs:
        raise Error(f"No output '{wanted}' of numbers: the model has {', '.join(file.outputs)}.")
    types = {y.name: y.type.tensor_type.elem_type for y in file.model.graph.output}
    whole = {onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL}
    floats = [name for name in file.outputs if types[name] not in whole]
    if not floats or (wanted and wanted not in floats):
        raise Error(
            f"The output '{wanted or min(types)}' is not a float. Choose one with --prediction."
        )
    return wanted or floats[0]


def examined(model: eager.nn.OnnxModule, inputs: Sequence[NDArray]) -> Prediction:
    """Puts large scores in the place of the last layer's, and looks at what comes out.

    So it does not matter in which operators a softmax or a sigmoid is written.
    """
    (name,) = model.output_names
    last = _last_layer(model, name)
    y, scores = example(model, inputs, name, last)
    if y.dtype not in FLOATS or y.shape[:1] != inputs[0].shape[:1]:
        raise Error(
            f"The output '{name}' is not a row of floats for each sample. Use --prediction."
        )
    random, dtype = np.random.default_rng(0), scores.dtype
    large = (random.uniform(4, 10, scores.shape) * random.choice([-1, 1], scores.shape)).astype(
        dtype
    )
    tried = np.concatenate(
        [y, *(example(model, inputs, name, **{last: z})[0] for z in (large, -large))]
    ).astype(float)
    if not (tried.min() > -1e-3 and tried.max() < 1 + 1e-3):
        return Prediction(name, y.shape[1:], "scores", None, None)
    softmax, sigmoid = (
        _before(model.file, name, "Softmax", "LogSoftmax"),
        _before(model.file, name, "Sigmoid", "Identity"),
    )
    errors = {a: np.abs(tried.sum(a) - 1).max() for a in range(1, y.ndim) if y.shape[a] > 1}
    axis = min(errors, key=errors.__getitem__, default=None)
    if axis and errors[axis] < (0.5 if softmax else 0.02):  # quantising may have rounded it
        return Prediction(name, y.shape[1:], "distribution", axis, softmax)
    if not sigmoid and (tried.max() < 0.9 or (tried == 0).mean() > 0.9):  # as of a unit vector
        return Prediction(name, y.shape[1:], "scores", None, None)
    return Prediction(name, y.shape[1:], "probabilities", None, sigmoid)


def _last_layer(model: eager.nn.OnnxModule, output: str) -> str:
    """The result of the last node that reads a weight."""
    varying, made, last = model.file.usage().varying, set(dict(model.named_parameters())), output
    nodes = needed_for(model.file.nodes, [output])
    read = {output, *(name for node in nodes for name in elements_read(node))}
    for node in nodes:
        if not made.isdisjoint(elements_read(node)):
            if varying.isdisjoint(node.output):
                made.update(node.output)
            else:
                last = next((name for name in node.output if name in read), last)
    return last


def _before(file: OnnxFile, output: str, kind: str, instead: str) -> str | None:
    """Adds nodes that make the output with `instead` for its last `kind`, which would saturate."""
    makers = {name: node for node in file.nodes for name in node.output[:1]}
    chain = [makers.get(output)]
    while (node := chain[0]) and node.op_type in LAYOUT:
        chain.insert(0, makers.get(node.input[0]))
    if not node or node.op_type != kind:
        return None
    name: str = node.input[0]
    for i, old in enumerate(
        n for n in chain if n and n.op_type not in ("Dropout", "QuantizeDequantize")
    ):
        new = onnx.NodeProto()
        new.CopyFrom(old)
        new.op_type = old.op_type if i else instead
        new.input[0], new.output[0] = name, (name := f"{old.output[0]}/logits")
        file.nodes.append(new)
    return name


def classes_of(file: OnnxFile) -> list[Any]:
    """The labels of the classes, where the file has them."""
    for node in all_nodes(file.model.graph.node):
        for key, labels in attributes_of(node).items():
            if key.startswith("classlabels_") and labels:
                return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in labels]
    made_by = {node.output[0]: node.op_type for node in file.nodes}
    for node in file.nodes:
        is_lookup = node.op_type == "ArrayFeatureExtractor" and node.input[0] in file.tensors
        if is_lookup and made_by.get(node.input[1]) == "ArgMax":
            return list(file.tensors[node.input[0]].ravel().tolist())
    for entry in file.model.metadata_props:
        if entry.key == CLASSES:
            try:
                labels = json.loads(entry.value)
            except (RecursionError, ValueError):  # another tool's note
                break
            if isinstance(labels, list) and all(isinstance(x, str) for x in labels):
                return labels
    return []


def note_classes(file: OnnxFile, classes: Sequence[str]) -> None:
    notes = {entry.key: entry.value for entry in file.model.metadata_props}
    notes.pop(CLASSES, None)
    onnx.helper.set_model_props(
        file.model, notes | ({CLASSES: json.dumps(classes)} if classes else {})
    )
