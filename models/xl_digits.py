"""Trains on handwritten digits with explicit graphs, a hand-written gradient and Adam."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilegrad.xl as xl
from models import digits_data
from tilegrad.xl import addons, ops

GOAL = 0.96
BATCH, PIXELS = 32, 64
Weights = dict[str, NDArray[Any]]


class Linear(addons.Module):
    def __init__(self, features: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.features, self.rng = features, rng

    def build(self, x: xl.Tensor) -> xl.Tensor:
        shape, spread = (x.shape[1], self.features), (2 / x.shape[1]) ** 0.5
        w = self.add_variable_input("w", lambda: self.rng.normal(0, spread, shape))
        b = self.add_variable_input("b", lambda: np.zeros(self.features))
        self.aux["x"], self.aux["w"] = x, w
        return x @ w + b

    def build_grad(self, dy: xl.Tensor) -> xl.Tensor:
        x: xl.Tensor = self.aux["x"]
        w: xl.Tensor = self.aux["w"]
        self.var_grad["w"], self.var_grad["b"] = x.T @ dy, ops.sum(dy, axis=0)
        return dy @ w.T


class Classifier(addons.Module):
    """Its own gradient is automatic, and calls those of its layers."""

    def build(self, x: xl.Tensor) -> xl.Tensor:
        rng = np.random.default_rng(0)
        (x,) = self.call_module(Linear(128, rng), "hidden")(x)
        (logits,) = self.call_module(Linear(10, rng), "output")(ops.gelu(x))
        return logits


class Adam(addons.Module):
    def build(self, weight: xl.TensorByRef, gradient: xl.Tensor, rate: float) -> None:
        def state(name: str, shape: tuple[int, ...]) -> xl.Tensor:
            return self.add_variable_input(name, lambda: np.zeros(shape), by_ref=True)

        mean, square = state("mean", weight.shape), state("square", weight.shape)
        ops.var_updates.accumulate_moving_average_(mean, gradient, 0.9)
        ops.var_updates.accumulate_moving_average_square_(square, gradient, 0.999)
        move = ops.var_updates.adam_updater(
            mean, square, time_step=state("step", ()), beta1=0.9, beta2=0.999
        )
        ops.scaled_add_(weight, move, b=-rate)


class TrainingStep(addons.Module):
    """Loads a batch, stores its loss, and updates the weights. Its own variables are Adam's."""

    def __init__(self) -> None:
        super().__init__()
        self.images = xl.h2d_stream((BATCH, PIXELS), xl.float32, "images")
        self.labels = xl.h2d_stream((BATCH,), xl.int32, "labels")
        self.losses = xl.d2h_stream((), xl.float32, "losses")

    def build(self, weights: list[xl.TensorByRef], forward: addons.GraphWithNamedArgs) -> None:
        backward = forward.autodiff(grads_required=forward.args.tensors)
        arguments = dict(zip(forward.args.tensors, weights, strict=True))
        call = forward.call_with_info(ops.host_load(self.images), args=arguments)
        loss, dy = addons.ops.cross_entropy_with_grad(call.outputs[0], ops.host_load(self.labels))
        ops.host_store(self.losses, loss)
        gradients = backward.call(dy, args=backward.grad_graph_info.inputs_dict(call))
        for weight, gradient in zip(weights, gradients, strict=True):
            self.call_module(Adam(), weight.name)(weight, gradient, rate=3e-3)


def fit(images: NDArray[Any], labels: NDArray[Any], epochs: int) -> Weights:
    """One run is one epoch, as a loop on the device."""
    ir = xl.Ir()
    ir.num_host_transfers = steps = len(images) // BATCH
    with ir.main_graph:
        step = TrainingStep()
        factories, forward = Classifier().create_graph(step.images.spec)
        weights = factories.init()
        ordered = [forward.args.to_mapping(weights)[t] for t in forward.args.tensors]
        moments, graph = step.create_graph(ordered, forward)
        ops.repeat(graph.graph, steps, ordered, inputs_dict=graph.args.to_mapping(moments.init()))

    rng = np.random.default_rng(0)
    with xl.Session(ir) as session:
        for epoch in range(1, epochs + 1):
            batches = rng.permutation(len(images))[: steps * BATCH].reshape(steps, BATCH)
            outputs = session.run({step.images: images[batches], step.labels: labels[batches]})
            print(f"epoch {epoch:2}, loss {outputs[step.losses].mean():.4f}")
    return {name: session.get_tensor_data(t) for name, t in weights.to_dict().items()}


def predict(trained: Weights, images: NDArray[Any]) -> NDArray[Any]:
    ir = xl.Ir()
    with ir.main_graph:
        data, source, x = addons.host_load(images, xl.float32, "images")
        factories, forward = Classifier().create_graph(x)
        weights = factories.init()
        (logits,) = forward.bind(weights).call(x)
        classes = addons.host_store(ops.argmax(logits, dim=1))
    with xl.Session(ir) as session:
        session.write_variables_data({weights[name]: array for name, array in trained.items()})
        return session.run({source: data})[classes]


def train(epochs: int = 30) -> float:
    """Returns the accuracy on held-out digits."""
    training, held_out = digits_data.load()
    trained = fit(training.images.reshape(-1, PIXELS), training.labels, epochs)
    return float(np.mean(predict(trained, held_out.images.reshape(-1, PIXELS)) == held_out.labels))


if __name__ == "__main__":
    accuracy = train()
    print(f"Accuracy on held-out digits: {accuracy:.1%}")
    sys.exit(accuracy < GOAL)
