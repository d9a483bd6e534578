"""Runs the node tests that ship with onnx through OnnxModule."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import tilegrad
from tilegrad import eager
from tilegrad_compiler.capture.onnx_files import weights
from tilegrad_compiler.capture.onnx_files.meanings.quantization import QUANTISED
from tilegrad_compiler.capture.onnx_files.meanings.table import MEANINGS
from tilegrad_compiler.capture.onnx_files.nodes import all_nodes
from tilegrad_compiler.core.dtypes import BY_NAME, FLOAT32, FLOAT64

RANDOM = ("bernoulli", "training_dropout", "random")


def as_array(x):
    if isinstance(x, TensorProto):
        return numpy_helper.to_array(x)
    return np.asarray(x) if isinstance(x, np.generic | int | float) else x


@cache
def cases():
    """By name, those of opset 9 or later that are not random and have tensors of our types."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        everything = load_model_tests(kind="node")
    found = {}
    for case in everything:
        inputs, outputs = ([as_array(x) for x in part] for part in case.data_sets[0])
        plain = all(isinstance(x, np.ndarray) and x.dtype.name in BY_NAME for x in inputs + outputs)
        plain &= all(x.type.HasField("tensor_type") for x in case.model.graph.input)
        recent = all(entry.domain or entry.version >= 9 for entry in case.model.opset_import)
        if plain and recent and not any(word in case.name for word in RANDOM):
            found[case.name] = case.model, inputs, outputs, case.rtol, case.atol
    return found


def run(module, inputs):
    results = module(*inputs)
    return results if isinstance(results, tuple) else (results,)


def check_values(name, compiled=False):
    model, inputs, expected, rtol, atol = cases()[name]
    if compiled:
        model, inputs = with_settings_as_initializers(model, inputs)
    module = eager.nn.OnnxModule(model)
    tensors = [eager.tensor(x) for x in inputs]
    results = run(tilegrad.inferenceModel(module) if compiled else module, tensors)
    for got, want in zip(results, expected, strict=True):
        got = got.numpy()
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:  # onnx's own runner allows bfloat16 two units in the last place
            relative = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(got.astype(FLOAT64), want.astype(FLOAT64), relative, atol)


def settings_of(model, inputs):
    """The inputs that are no float operand, which real files hold as constants."""
    names = [x.name for x in model.graph.input]
    stand_ins = {name: np.ones(1, x.dtype) for name, x in zip(names, inputs, strict=True)}
    outputs = [y.name for y in model.graph.output]
    return set(names) - set(weights.Usage(model.graph.node, stand_ins, [], outputs).operands())


def with_settings_as_initializers(model, inputs):
    copy, settings = onnx.ModelProto(), settings_of(model, inputs)
    copy.CopyFrom(model)
    pairs = list(zip((x.name for x in model.graph.input), inputs, strict=True))
    copy.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in pairs if k in settings)
    return copy, [x for name, x in pairs if name not in settings]


def in_double(model):
    """The same model with float64 wherever it names float32, for finite differences."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for node in all_nodes(copy.graph.node):
        if node.op_type == "ConstantOfShape" and not node.attribute:
            zero = numpy_helper.from_array(np.zeros(1))
            node.attribute.append(onnx.helper.make_attribute("value", zero))
        for attribute in node.attribute:
            if attribute.name in ("to", "softmax_precision") and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.DOUBLE
            elif attribute.t.data_type == TensorProto.FLOAT:
                wide = numpy_helper.to_array(attribute.t).astype(FLOAT64)
                attribute.t.CopyFrom(numpy_helper.from_array(wide))
            elif attribute.name in ("value_float", "value_floats"):
                wide = np.array(onnx.helper.get_attribute_value(attribute), FLOAT64)
                attribute.CopyFrom(
                    onnx.helper.make_attribute("value", numpy_helper.from_array(wide))
                )
    return copy


def check_gradients(name):
    """Along a random direction, by central differences. False if there is nothing to check."""
    model, inputs, expected, *_ = cases()[name]
    floats = [x for x in inputs + expected if x.dtype.kind not in "biu"]
    if not all(x.dtype in (FLOAT32, FLOAT64) for x in floats):
        return False
    if any(n.op_type not in MEANINGS or n.op_type in QUANTISED for n in model.graph.node):
        return False  # without a gradient, or a function, whose `_expanded` twin is checked
    settings, random = settings_of(model, inputs), np.random.default_rng(0)
    moving = [i for i, x in enumerate(model.graph.input) if x.name not in settings]
    module = eager.nn.OnnxModule(in_double(model))
    inputs = [x.astype(FLOAT64) if x.dtype == FLOAT32 else x for x in inputs]
    directions = {i: random.normal(size=inputs[i].shape) for i in moving}
    factors = [random.normal(size=y.shape) for y in expected]
    # The cases like to sit on kinks and ties.
    start = {i: inputs[i] * (1 - 1e-2 * random.random(inputs[i].shape)) for i in moving}
    start = {i: x + 1e-2 * random.random(x.shape) * (x == 0) for i, x in start.items()}

    def total(step):
        moved = {i: eager.tensor(np.asarray(start[i] + step * directions[i])) for i in moving}
        leaves = [x.requires_grad_() for x in moved.values()]
        results = run(module, [moved.get(i, x) for i, x in enumerate(inputs)])
        pairs = [(y, f) for y, f in zip(results, factors, strict=True) if y.is_floating_point()]
        return sum((y * eager.tensor(np.asarray(f))).sum() for y, f in pairs), leaves

    value, leaves = total(0)
    if not (isinstance(value, eager.Tensor) and value.requires_grad and value.isfinite()):
        return False
    gradients = eager.autograd.grad(value, leaves, allow_unused=True)
    pairs = zip(gradients, directions.values(), strict=True)
    slope = sum((g.numpy() * direction).sum() for g, direction in pairs if g is not None)
    difference = (total(1e-7)[0] - total(-1e-7)[0]).item() / 2e-7
    np.testing.assert_allclose(slope, difference, rtol=1e-4, atol=1e-5)
    return True
