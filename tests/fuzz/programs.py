"""A program is a random model with its data, its optimizer and its options."""

import math
import random
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilegrad
from tests.fuzz.draws import VOCABULARY, Draw
from tests.fuzz.effect_layers import EFFECT_LAYERS
from tests.fuzz.loss_layers import LOSSES
from tests.fuzz.module_layers import MODULE_LAYERS
from tests.fuzz.optimizers import Recipe, random_recipe
from tests.fuzz.tensor_layers import TENSOR_LAYERS

LAYERS = TENSOR_LAYERS | MODULE_LAYERS | EFFECT_LAYERS
_COMMON = "linear convolution batch_norm layer_norm max_pool attention recurrent relu chain written"
_MENU = [*LAYERS, *_COMMON.split() * 2]
_PURE = LAYERS.keys() - {*EFFECT_LAYERS, "batch_norm", "instance_norm", "reparametrized"}
_LARGEST_SAMPLE = 8000  # elements


class Layer(NamedTuple):
    name: str
    seed: int
    wiring: str = "plain"

    def __call__(self, model, x, tokens, earlier):
        def once(x):
            return LAYERS[self.name](Draw(self.seed, model, tokens, earlier), x)

        if self.wiring == "on some rows":
            is_chosen = tokens[:, 0] > 2
            some = LAYERS[self.name](Draw(self.seed, model, tokens[is_chosen]), x[is_chosen])
            return some.new_zeros(len(x), *some.shape[1:]).index_put((is_chosen,), some)
        y = checkpoint(once, x, use_reentrant=False) if self.wiring == "checkpoint" else once(x)
        if self.wiring == "with slope" and x.requires_grad and y.requires_grad:
            (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
            return y + slope.tanh().mean()
        if self.wiring == "recomputed":
            return tilegrad.recomputationCheckpoint(y)
        if self.wiring == "twice" and y.shape == x.shape:
            return once(y)
        return x + y if self.wiring == "residual" and y.shape == x.shape else y


class Batching(NamedTuple):
    iterations: int = 1
    accumulation: int = 1
    replicas: int = 1
    reduction: str = "Mean"
    output: str = "All"
    shares_buffers: bool = True

    def options(self):
        options = tilegrad.Options().deviceIterations(self.iterations)
        options.replicationFactor(self.replicas).broadcastBuffers(self.shares_buffers)
        options.Training.gradientAccumulation(self.accumulation)
        reduction = tilegrad.ReductionType[self.reduction]
        options.Training.accumulationAndReplicationReductionType(reduction)
        return options.outputMode(tilegrad.OutputMode[self.output])


class Network(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.gain = program, nn.Parameter(torch.tensor([0.9]))  # never frozen

    def features(self, x, tokens):
        values = [x * Draw(0, self, tokens).weight(x.shape[-1]) if self.program.is_scaled else x]
        for layer in self.program.layers:
            values.append(layer(self, values[-1], tokens, tuple(values)))
        return values[-1]

    def forward(self, x, tokens):
        y, (name, seed) = self.features(x, tokens), self.program.loss
        scores = y.flatten(1) * self.gain
        loss = LOSSES[name](Draw(seed, self, tokens), scores) if len(x) else scores.sum()
        return y, tilegrad.identity_loss(loss, "none")


class Program(NamedTuple):
    seed: int
    shape: tuple[int, ...]
    layers: tuple[Layer, ...]
    loss: tuple[str, int]
    recipe: Recipe
    batching: Batching
    frozen_share: float
    is_scaled: bool
    """Whether a weight comes first, so that every layer's input needs a gradient."""
    later_rows: tuple[int, ...]
    """The batch sizes of the calls after the first."""
    has_ties: bool
    """Whether the inputs are whole numbers, many of them equal or zero."""
    dtype: torch.dtype

    @property
    def rows(self):
        return self.shape[0], *self.later_rows

    def inputs(self, pieces, call=0):
        generator = torch.Generator().manual_seed(self.seed * 2 + call)
        rows = self.rows[call] * pieces
        x = torch.randn(rows, *self.shape[1:], generator=generator)
        x = (x.round() + 0 if self.has_ties else x).to(self.dtype)
        return x, torch.randint(VOCABULARY, (rows, 3), generator=generator)

    def calls(self):
        return [self.inputs(math.prod(self.batching[:3]), call) for call in range(len(self.rows))]

    def model(self):
        model, draw = Network(self), random.Random(self.seed)
        model(*self._replace(dtype=torch.float32).inputs(1))
        for weight in model.parameters():
            weight.requires_grad = weight is model.gain or draw.random() >= self.frozen_share
        return model.to(self.dtype)

    def takes_all_calls(self):
        model = Network(self)
        try:
            for call, rows in zip(self.calls(), self.rows, strict=True):
                for x, tokens in zip(
                    *(x.tensor_split(len(x) // rows if rows else 1) for x in call), strict=True
                ):
                    (loss := model(x.float(), tokens)[1]).backward()
                    assert loss.isfinite() and all(
                        x.isfinite().all() for x in model.state_dict().values()
                    )
        except (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError):
            return False
        return True

    def is_valid(self):
        """Whether PyTorch takes it, and its values are small and finite."""
        try:
            y, loss = Network(self)(*self._replace(dtype=torch.float32).inputs(1))
            loss.backward()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return False
        return 0 < y[0].numel() <= _LARGEST_SAMPLE and y.ndim < 7 and bool(y.abs().max() < 50)


def generate(seed):
    d = Draw(seed, None, None)
    shape = [d.of(1, 2, 3, 4, 5), *(d.size() for _ in range(d.of(1, 2, 2, 3, 3)))]
    if d.flag(0.2):  # enough for whole vectors, blocks and the kernels that small tensors lack
        shape[1:] = [n * d.of(1, 4, 8) + d.of(0, 1) for n in shape[1:]]
    while math.prod(shape[1:]) > _LARGEST_SAMPLE / 2:
        shape[shape.index(max(shape))] //= 2
    batching = Batching()
    if d.flag(0.25):
        counts = d.of(1, 1, 2), d.of(1, 2, 3), d.of(1, 1, 2)
        modes = d.of("Mean", "Sum"), d.of("All", "Final", "Sum")
        batching = Batching(*counts, *modes, shares_buffers=d.flag(0.7))
    loss = d.choice([*LOSSES, "cross_entropy", "regression"]), d.randrange(1, 10**6)
    flags = d.of(0, 0, 0.3, 0.7), d.flag(0.8), (shape[0] + d.of(1, 2, 17),), d.flag(0.15)
    dtype = torch.float64 if d.flag(0.05) else torch.float32
    program = Program(seed, tuple(shape), (), loss, random_recipe(d), batching, *flags, dtype)
    length = d.of(1, 2, 2, 3, 3, 4)
    for _ in range(4 * length):
        name, wiring = d.choice(_MENU), d.of(*["plain"] * 4, "residual", "twice", "recomputed")
        if name in _PURE and d.flag(0.1):
            wiring = d.of("checkpoint", "with slope", "with slope")
        layer = Layer(name, d.randrange(1, 10**6), wiring)
        longer = program._replace(layers=(*program.layers, layer))
        program = longer if longer.is_valid() else program
        if len(program.layers) == length:
            break
    return with_more_sizes(program, d)


def with_more_sizes(program, d):
    """All that PyTorch takes of: sizes from data, and batches of another size, of 1 and of 0."""
    others, program = (*program.later_rows, 1, 0), program._replace(later_rows=())
    for i, layer in enumerate(program.layers):
        if layer.wiring == "plain" and layer.name in _PURE and d.flag(0.2):
            layers = (
                *program.layers[:i],
                layer._replace(wiring="on some rows"),
                *program.layers[i + 1 :],
            )
            changed = program._replace(layers=layers)
            program = changed if changed.is_valid() and changed.takes_all_calls() else program
    for rows in others:
        longer = program._replace(later_rows=(*program.later_rows, rows))
        program = longer if longer.takes_all_calls() else program
    return program


def simpler(program):
    """Programs that differ from this one by one simplification."""
    layers = program.layers
    for i, layer in enumerate(layers):
        yield program._replace(layers=layers[:i] + layers[i + 1 :])
        yield program._replace(layers=(*layers[:i], Layer(*layer[:2]), *layers[i + 1 :]))
    yield program._replace(batching=Batching())
    yield program._replace(recipe=Recipe("SGD", [{"lr": 0.03}], None))
    yield program._replace(loss=("weighted_mean", 10**6))
    yield program._replace(frozen_share=0)
    yield program._replace(later_rows=program.later_rows[:-1])
    yield program._replace(has_ties=False)
    yield program._replace(dtype=torch.float32)
