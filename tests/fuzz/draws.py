"""The random choices of one layer.

A layer is a function `(draw, x)`. It runs in every forward pass with a fresh `Draw` of the same
seed, so it chooses alike each time. Its members are made in the first pass, and looked up later.
"""

import itertools
import math
import random

import torch
from torch import nn

SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17)
VOCABULARY = 5


class Draw(random.Random):
    def __init__(self, seed, model, tokens, earlier=()):
        super().__init__(seed)
        self._model, self._earlier, self.tokens = model, earlier, tokens
        self._names = (f"m{seed}_{i}" for i in itertools.count())

    def __new__(cls, seed, *_):
        return super().__new__(cls, seed)

    def of(self, *options):
        return self.choice(options)

    def flag(self, chance=0.5):
        return self.random() < chance

    def size(self):
        return self.choice(SIZES)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def divisor(self, n):
        return self.choice([k for k in range(1, n + 1) if n % k == 0])

    def axis(self, x):
        """Any but the batch's, counted from either end."""
        return self.randrange(1, x.ndim) - x.ndim * self.flag()

    def axes(self, x):
        return self.sample(range(1, x.ndim), self.randint(1, x.ndim - 1))

    def ranked(self, x, rank):
        """`x` with so many axes, by joining its last ones or splitting some."""
        x = x.flatten(rank - 1) if x.ndim > rank else x
        while x.ndim < rank:
            axis = self.randrange(1, x.ndim)
            x = x.unflatten(axis, (self.divisor(x.shape[axis]), -1))
        return x

    def _member(self, make, register):
        name, seed = next(self._names), self.getrandbits(32)
        if not hasattr(self._model, name):
            torch.default_generator.manual_seed(seed)
            register(name, make())
        return getattr(self._model, name)

    def _tied(self, new):
        alike = [p for p in self._model.parameters() if p.shape == new.shape]
        return alike[0] if alike and torch.rand(()) < 0.5 else new

    def weight(self, *shape):
        def make():
            return self._tied(nn.Parameter(torch.randn(shape) * 0.6))

        return self._member(make, self._model.register_parameter)

    def buffer(self, *shape):
        return self._member(lambda: torch.randn(shape), self._model.register_buffer)

    def indices(self, limit, *shape):
        return self._member(lambda: torch.randint(limit, shape), self._model.register_buffer)

    def module(self, kind, *args, **kwargs):
        def make():
            module = kind(*args, **kwargs).train(bool(torch.rand(()) < 0.85))
            for x in module.parameters():  # scales of one and biases of zero would hide faults
                x.data += torch.randn(x.shape) * 0.2
            if "weight" in dict(module.named_parameters()):
                module.weight = self._tied(module.weight)
            return module

        return self._member(make, self._model.add_module)

    def broadcast_shape(self, x):
        shape = [n if self.flag(0.65) else 1 for n in x.shape[1:]]
        return shape[self.of(0, 0, self.randint(0, len(shape))) :]

    def other(self, x):
        """A tensor that broadcasts to `x`."""
        kind, shape = self.random(), self.broadcast_shape(x)
        alike = [y for y in self._earlier if y.shape == x.shape and y is not x]
        if kind < 0.2 and alike:
            return self.choice(alike)
        if kind < 0.35:
            return x.mean(self.axes(x), keepdim=True).cos()
        return self.buffer(*shape) if kind < 0.5 else self.weight(*shape)

    def mask(self, x):
        return x > self.other(x) if self.flag() else self.buffer(*self.broadcast_shape(x)) > 0

    def positions(self, limit, *shape):
        """Indices for each sample that come from the input, and repeat."""
        offsets = self.indices(limit, math.prod(shape))
        return ((self.tokens[:, :1] + offsets) % limit).unflatten(1, shape or (1,))
