"""An edit to a Python value that `forward` reads reaches the next call, and others cost nothing."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import operator
import os
import sys
import types
import weakref
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn

import tilegrad
from tests.scripts.both_ways import as_eager, compare, counts, net, scaled

GAIN = 1.0
SETTINGS = Namespace(gain=1.0)
TABLE = torch.ones(1)
OTHER = types.ModuleType("other")
THIS = sys.modules[__name__]


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Config:
    shared = 1.0

    def __init__(self):
        self.gain, self._hidden, self.steps = 1.0, 1.0, 0

    @property
    def hidden(self):
        return self._hidden

    def get(self):
        return self

    def __call__(self):
        return self.gain

    def __getitem__(self, key):
        return getattr(self, key)


class Mode(enum.Enum):
    SOFT, HARD = 1.0, 3.0


def closure():
    gain = 1.0

    def edit():
        nonlocal gain
        gain = 3.0

    return lambda m: gain, edit


def on(make, read, edit):
    """The model has what `make` gives as `it`."""
    return lambda: (lambda m: read(m.it), lambda: edit(it), it := make())


def assign(name, value=3.0):
    return lambda it: setattr(it, name, value)


def put(key):
    return lambda it: it.__setitem__(key, 3.0)


def default_argument(m, gains=[1.0]):  # noqa: B006
    return gains[0]


CASES = {
    "global": on(list, lambda _: GAIN, lambda _: setattr(THIS, "GAIN", 3.0)),
    "global object": on(list, lambda _: SETTINGS.gain, lambda _: assign("gain")(SETTINGS)),
    "global tensor": on(
        list, lambda _: TABLE.sum(), lambda _: assign("TABLE", torch.ones(3))(THIS)
    ),
    "by globals()": on(list, lambda _: globals()["GA" + "IN"[:]], lambda _: assign("GAIN")(THIS)),
    "module": on(list, lambda _: getattr(OTHER, "gain", 1), lambda _: assign("gain")(OTHER)),
    "environment": on(
        list, lambda _: float(os.environ.get("A_GAIN", 1)), lambda _: os.environ.update(A_GAIN="3")
    ),
    "closure": lambda: (*closure(), None),
    "default": on(list, default_argument, lambda _: put(0)(default_argument.__defaults__[0])),
    "class": on(Config, lambda it: it.shared, lambda _: assign("shared")(Config)),
    "shadowed": on(Config, lambda it: it.shared, assign("shared")),
    "method": on(Config, lambda it: it.get().gain, assign("gain")),
    "replaced method": on(Config, lambda it: it.get().gain, assign("get", lambda: Slotted(3.0))),
    "property": on(Config, lambda it: it.hidden, assign("_hidden")),
    "callable": on(Config, lambda it: it(), assign("gain")),
    "name in a variable": on(Config, lambda it: it["GAIN".lower()], assign("gain")),
    "computed name": on(Config, lambda it: getattr(it, "GAIN".lower()), assign("gain")),
    "vars": on(Config, lambda it: sum(vars(it).values()), assign("_hidden")),
    "copy": on(Config, lambda it: copy.deepcopy(it)(), assign("gain")),
    "asdict": on(Slotted, lambda it: sum(dataclasses.asdict(it).values()), assign("gain")),
    "attrgetter": on(Config, lambda it: operator.attrgetter("gain")(it), assign("gain")),
    "added": on(Namespace, lambda it: getattr(it, "gain", 1), assign("gain")),
    "removed": on(Config, lambda it: 1 + hasattr(it, "gain"), lambda it: delattr(it, "gain")),
    "slot": on(Slotted, lambda it: it.gain, assign("gain")),
    "set": on(set, lambda it: 1 + ("kl" in it), lambda it: it.add("kl")),
    "deque": on(lambda: collections.deque([1.0], 1), sum, lambda it: it.append(3.0)),
    "list": on(lambda: [1.0], sum, lambda it: it.append(3.0)),
    "key": on(lambda: {"a": {"b": 1.0}}, lambda it: it["a"]["b"], lambda it: put("b")(it["a"])),
    "new key": on(dict, lambda it: it.get("a", 1.0), put("a")),
    "all values": on(lambda: {"a": 1, "b": 1}, lambda it: it["a"] + sum(it.values()), put("b")),
    "chain": on(lambda: collections.ChainMap({}, {"a": 1}), lambda it: it["a"], put("a")),
    "element": on(lambda: np.ones(2), lambda it: float(it[1]), put(1)),
    "array": on(lambda: np.ones(2, "f"), lambda it: torch.from_numpy(it).sum(), put(1)),
    "enum": on(
        lambda: Namespace(mode=Mode.SOFT), lambda it: it.mode.value, assign("mode", Mode.HARD)
    ),
    "sign": on(
        lambda: [0.0], lambda it: 2 + np.copysign(1, it[0]), lambda it: it.__setitem__(0, -0.0)
    ),
    "partial": on(
        lambda: functools.partial(sum, [1.0]), lambda it: it(), lambda it: put(0)(it.args[0])
    ),
    "weak": on(
        lambda: [c := Config(), weakref.proxy(c)][::-1],
        lambda it: it[0].gain,
        lambda it: assign("gain")(it[1]),
    ),
    "variable": on(
        lambda: contextvars.ContextVar("gain"), lambda it: it.get(1), lambda it: it.set(3)
    ),
    "of a tensor": on(lambda: torch.ones(1), lambda it: getattr(it, "gain", 1), assign("gain")),
    "layer": on(nn.LeakyReLU, lambda it: it(-torch.ones(())), assign("negative_slope")),
}


@pytest.fixture(autouse=True)
def reset():
    def restore():
        vars(THIS).update(GAIN=1.0, TABLE=torch.ones(1))
        SETTINGS.gain = Config.shared = default_argument.__defaults__[0][0] = 1.0
        vars(OTHER).pop("gain", None), os.environ.pop("A_GAIN", None)

    yield restore
    restore()


@pytest.mark.parametrize("case", CASES)
def test_an_edit_reaches_the_next_call(case, reset):
    def script(wrap, x):
        reset()
        read, edit, it = CASES[case]()
        step = wrap(model := scaled(read, it=it))
        first, before = [step(x).item(), step(x).item()], float(read(model))
        edit()
        assert float(read(model)) != before
        return first, step(x).item(), step(x).item(), model.state_dict()

    compare(script, compiles=2, traces=2)


@as_eager(traces=1)
def test_an_edit_beside_what_is_read_traces_nothing(wrap, x):
    model = scaled(
        lambda m: m.config.gain * m.parts["kl"], config=Config(), parts={"kl": 2, "n": 0}
    )
    step = wrap(model)
    for i in range(3):
        step(x)
        model.config.steps, model.parts["n"], model.note = i, i, i
        model.config.gain = float("1")
    return model.state_dict()


@as_eager(compiles=2)
def test_a_float_that_changes_in_each_step_becomes_an_input(wrap, x):
    step = wrap(model := scaled(lambda m: min(m.beta, 0.75) ** 2, beta=0.0))
    for i in range(8):
        model.beta = i / 8
        step(x)
    return model.state_dict()


def test_so_does_a_dropout_rate():
    step, x = tilegrad.inferenceModel(layer := nn.Dropout()), torch.ones(20000)
    for layer.p in (0.1, 0.2, 0.5, 0.75):
        y = step(x)
        assert y.max() == pytest.approx(1 / (1 - layer.p))
        assert (y == 0).float().mean() == pytest.approx(layer.p, abs=0.015)
    assert counts(step)[0] == 2


@as_eager(compiles=1, traces=1)
def test_a_tensor_may_give_way_to_another_like_it(wrap, x):
    step = wrap(model := scaled(lambda m: m.mask.sum(), mask=torch.ones(2)))
    for i in range(3):
        step(x)
        model.mask = torch.full((2,), i / 2)
    return model.state_dict()


@as_eager()
def test_one_of_two_references_is_replaced(wrap, x):
    shared = Config()
    step = wrap(model := scaled(lambda m: m.a.gain + 2 * m.b.gain, a=shared, b=shared))
    step(x)
    model.a = Config()
    step(x)
    shared.gain = 3.0
    return step(x).item()


@pytest.mark.parametrize(
    "make", [type("Plain", (), {"gain": 1.0}), Slotted, lambda: Namespace(gain=1.0)]
)
def test_an_argument_is_edited_or_made_anew(make):
    def script(wrap, x):
        step, given = wrap(net(lambda m, x, it: m.fc(x).square().mean() * it.gain)), make()
        losses = [step(x, given), step(x, make()), step(x, given)]
        given.gain = 3.0
        return [*losses, step(x, given), step(x, make())]

    compare(script, compiles=2, traces=2)


@as_eager()
def test_hooks_and_custom_backward_functions_read_values_too(wrap, x):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h.clone())
        backward = staticmethod(lambda ctx, g: -config.gain * g)

    config, model = Config(), net(lambda m, x: Reverse.apply(m.fc(x)).square().mean())
    model.fc.bias.register_hook(lambda g: g * config.hidden)
    (step := wrap(model))(x)
    config.gain = 0.5
    step(x)
    config._hidden = 4.0
    step(x)
    return model.state_dict()


def test_arguments_that_compare_equal_are_told_apart():
    step = tilegrad.inferenceModel(model := net(lambda m, x, k: 1 / (x * k)))
    for k in (0.0, -0.0, 1, 1.0, True, np.float32(-0.0), float("nan"), float("nan")):
        torch.testing.assert_close(step(x := torch.ones(2).long(), k), model(x, k), equal_nan=True)
    assert counts(step)[1] == 7


def test_inference_follows_the_callers_gradient_mode():
    step = tilegrad.inferenceModel(net(lambda m, x: x * torch.is_grad_enabled()))
    with torch.no_grad():
        assert step(torch.ones(1)) == 0
    assert step(torch.ones(1)) == 1


def test_the_users_profiler_goes_on_after_a_trace():
    import cProfile
    import pstats

    with cProfile.Profile() as profile:
        tilegrad.inferenceModel(nn.ReLU())(torch.ones(1))
        Config().get()
    assert "get" in {name for _, _, name in pstats.Stats(profile).stats}


@as_eager()
def test_an_attribute_of_a_tensor_argument(wrap, x):
    step = wrap(net(lambda m, x: m.fc(x).square().mean() * getattr(x, "gain", 1)))
    return [step(x).item(), *(step(x).item() for x.gain in (2, 3))]


@pytest.mark.parametrize("kind", [torch.optim.SGD, tilegrad.optim.SGD])
@pytest.mark.parametrize(
    "rate", [lambda m: m.optimizer.param_groups[0]["lr"], lambda m: m.schedule.get_last_lr()[0]]
)
def test_the_learning_rate_is_read(kind, rate):
    def script(wrap, x):
        model = scaled(rate)
        model.optimizer = kind(model.parameters(), 0.5)
        model.schedule = torch.optim.lr_scheduler.ExponentialLR(model.optimizer, 0.5)
        step = wrap(model, optimizer=model.optimizer)
        return [step(x).item() + (model.schedule.step() or 0) for _ in range(5)]

    compare(script, compiles=2)
