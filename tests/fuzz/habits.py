"""What scripts do beside arithmetic. Each habit sets a model up, and gives a layer and an edit.

A layer maps `WIDTH` features to as many. What it keeps goes in `model.kept`, which is compared.
"""

import collections
import random
import types

import numpy as np
import torch
from torch import nn

WIDTH = 4
GAIN = 1.0


def a_global(d, model):
    def edit(value=None):
        global GAIN
        GAIN = value or d.uniform(0.5, 1.5)

    edit(1.0)
    return lambda x: x * GAIN, edit


def a_closure(d, model):
    power = 1

    def edit():
        nonlocal power
        power = d.randint(1, 3)

    return lambda x: x**power, edit


def a_field(d, model):
    slotted = type("Slotted", (), {"__slots__": ("gain",)})
    owner = d.choice([types.SimpleNamespace(), slotted(), type("Class", (), {}), nn.Identity()])
    owner.gain, table = 1.0, {"owners": [owner]}
    return (
        lambda x: x * table["owners"][0].gain,
        lambda: setattr(owner, "gain", d.choice([2, d.random()])),
    )


def an_element(d, model):
    kind = d.choice([list, collections.deque, np.array, torch.tensor])
    numbers = kind([1.0, 0.5])
    return lambda x: x * numbers[0] + numbers[1], lambda: numbers.__setitem__(0, d.random())


def a_switch(d, model):
    chosen = set()
    return lambda x: x.sin() if "sine" in chosen else x, lambda: chosen.__ixor__({"sine"})


def a_hook(d, model):
    layer, handles = model.adopt(nn.Identity()), []

    def keep(module, inputs, y):
        model.kept["features"] = y.detach()
        return y * 0.5

    def edit():
        handles.pop().remove() if handles else handles.append(layer.register_forward_hook(keep))

    edit()
    return layer, edit


def a_frozen_layer(d, model):
    layer = model.adopt(nn.Linear(WIDTH, WIDTH))
    return layer, lambda: layer.weight.requires_grad_(not layer.weight.requires_grad)


def an_edited_weight(d, model):
    weight = model.adopt(layer := nn.Linear(WIDTH, WIDTH)).weight
    edits = [
        lambda: weight.data.mul_(0.5),
        lambda: setattr(weight, "data", weight.data * 0.5),
        lambda: setattr(weight, "data", weight.data.t().contiguous().t()),
    ]
    return layer, lambda: d.choice(edits)()


def a_mode(d, model):
    layer = model.adopt(nn.BatchNorm1d(WIDTH, eps=0.1))
    return layer, lambda: layer.train(not layer.training)


def a_normalised_weight(d, model):
    return model.adopt(nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))), lambda: None


def a_recurrent_state(d, model):
    kept, name = model.kept, f"state {d.random()}"

    def layer(x):
        y = x if kept.get(name) is None else x + kept[name] * 0.5
        kept[name] = y.detach()
        return y

    return layer, lambda: kept.pop(name, None)


def a_log(d, model):
    log = model.kept.setdefault("log", [])
    return lambda x: log.append(x.detach().mean()) or x, lambda: log.clear()


def a_view_that_is_kept(d, model):
    def layer(x):
        model.kept["row"] = (y := x * 2).detach()[0]
        return y.add_(1)

    return layer, lambda: None


def a_view_of_a_buffer(d, model):
    (layer := nn.Identity()).register_buffer("shift", torch.zeros(WIDTH))
    model.adopt(layer)

    def shifted(x):
        model.kept["half"] = layer.shift[::2].add_(x.detach()[0, :2])
        return x + layer.shift

    return shifted, lambda: model.kept["half"].zero_() if "half" in model.kept else None


def a_counter(d, model):
    model.kept["calls"] = 0

    def layer(x):
        model.kept["calls"] += 1
        return x / model.kept["calls"]

    return layer, lambda: model.kept.update(calls=0)


def pythons_chance(d, model):
    draw = d.choice([random.random, np.random.rand, np.random.default_rng(0).random])
    return d.choice([lambda x: x * draw(), lambda x: x.cos() if draw() < 0.5 else x]), lambda: None


def pytorchs_chance(d, model):
    """The compiled step leaves its draws behind, and the eager one is given those."""
    draw = d.choice(
        [
            lambda x: nn.functional.dropout(x, 0.3),
            lambda x: x * torch.rand_like(x),
            lambda x: x * torch.empty_like(x).uniform_(0.5, 1.5),
            lambda x: x * torch.bernoulli(torch.full_like(x, 0.7)),
        ]
    )

    def layer(x):
        if model.given_draws is not None:
            return (x + 3) * model.given_draws.pop(0).to(x.dtype) / 3
        model.draws.append(((y := draw(x + 3)) / (x + 3)).detach())
        return y / 3

    return layer, lambda: None


HABITS = [
    *(a_global, a_closure, a_field, an_element, a_switch, a_hook, a_frozen_layer, a_mode),
    *(an_edited_weight, a_normalised_weight, a_recurrent_state, a_log, a_view_that_is_kept),
    *(a_view_of_a_buffer, a_counter, pythons_chance, pytorchs_chance),
]
