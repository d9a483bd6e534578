"""Rules and passes keep a batch dimension symbolic."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from graph_checks import verify_graph
from graphs import build
from tilegrad.backends.kernels import has_standard_kernel
from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.shapes import Symbol
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.functions import convolution, linear, losses, pooling, shaping
from tilegrad_compiler.graph.nodes import to_model
from tilegrad_compiler.passes.pipeline import passes_for, run_passes

N = Symbol.named("N")


def ours(x, labels, filters, weight, bias):
    y = convolution.convolution(x, filters, None, 1, 1, 1, False, 0, 1)
    y = pooling.max_pool(2, op.Relu(y), 2)[0]
    logits = linear.linear(shaping.reshape(y, [-1, 12]), weight, bias)
    loss = losses.cross_entropy_loss(logits, labels) + logits.mean((0, 1), keepdims=False)
    wrt = [filters, weight, bias]
    gradients = current_interpreter().backward([(loss, constant(1, FLOAT32))], wrt)
    return [loss, *(gradients[w] for w in wrt)]


def theirs(x, labels, filters, weight, bias):
    y = F.max_pool2d(F.conv2d(x, filters, padding=1).relu(), 2)
    logits = F.linear(y.reshape(-1, 12), weight, bias)
    loss = F.cross_entropy(logits, labels) + logits.mean()
    return [loss, *torch.autograd.grad(loss, [filters, weight, bias])]


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_one_training_graph_serves_every_batch_size_on_stock_onnxruntime(level):
    shapes = [(3, 2, 3, 3), (5, 12), (5,)]
    types = [Value((N, 2, 4, 4), FLOAT32), Value((N,), INT64), *(Value(s, FLOAT32) for s in shapes)]
    graph, _ = build(ours, types)
    run_passes(graph, passes_for(has_standard_kernel), lambda stage, graph: verify_graph(graph))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    session = onnxruntime.InferenceSession(to_model(graph).SerializeToString(), options)
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for batch in (1, 4):
        inputs = [torch.randn(batch, 2, 4, 4), torch.randint(5, (batch,)), *weights]
        actual = session.run(None, {f"x{i}": x.detach().numpy() for i, x in enumerate(inputs)})
        for got, want in zip(actual, theirs(*inputs), strict=True):
            np.testing.assert_allclose(got, want.detach(), rtol=1e-4, atol=1e-4)
