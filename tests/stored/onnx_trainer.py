"""A file with a weight in a `Constant`, which the first release left fixed."""

import numpy as np
import onnx.parser

import tilegrad
from tilegrad import eager

TEXT = """<ir_version: 10, opset_import: ["": 20]> g (float[4, 2] x) => (float[4, 2] y)
    <float[2, 2] w = {1, -2, 0.5, 3}, float scale = {0.5}> {
    v = Constant<value = float[2, 2] {0.5, 1, -1, 2}>()
    h = MatMul(x, w)  scaled = Mul(h, scale)  y = MatMul(scaled, v) }"""
X = np.arange(8, dtype=np.float32).reshape(4, 2) / 8


class Square(eager.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = eager.nn.OnnxModule(onnx.parser.parse_model(TEXT))

    def forward(self, x):
        return (self.net(x) ** 2).mean()


def trainer():
    model = Square()
    return tilegrad.trainingModel(model, None, eager.optim.Adam(model.parameters(), lr=0.05))
