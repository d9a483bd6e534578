"""Small ONNX files, and stock onnxruntime as their judge."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper

from tilegrad import eager


def model_of(text, opset=17, domains="", **tensors):
    """A tuple stands for random float32 values of that shape."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{domains}]> {text}')
    random = np.random.default_rng(0)
    for name, x in tensors.items():
        x = random.normal(size=x).astype(np.float32) if isinstance(x, tuple) else np.asarray(x)
        model.graph.initializer.append(numpy_helper.from_array(x, name))
    return model


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def run(model, **inputs):
    session = session_of(model)
    names = [y.name for y in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def check_standard(model):
    onnx.checker.check_model(model, full_check=True)
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 20)]


def exported(module, inputs, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, inputs, path, dynamo=False, do_constant_folding=False, **options)
    return path


class SquaredError(eager.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.net = eager.nn.OnnxModule(source)

    def forward(self, x, target):
        return eager.nn.functional.mse_loss(self.net(x), target)


def arrays(module):
    return {name: x.detach().numpy().copy() for name, x in module.state_dict().items()}


def assert_same(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance, err_msg=name)
