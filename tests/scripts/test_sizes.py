"""Calls of many sizes give eager's results from a few traces."""

import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilegrad
from scripts.both_ways import compare, counts, net

SHAPES = [(6, 5), (6, 9), (6, 2), (3, 7), (1, 4), (5, 1), (1, 1), (4, 4), (6, 5), (2, 11)]


def over_shapes(forward, shapes=SHAPES, make=torch.randn, members=dict, **batching):
    def script(wrap, _):
        step = wrap(model := net(forward, **members()), **batching)
        return [step(make(*shape, 4)) for shape in shapes], dict(model.state_dict())

    return script


def written_in_place(m, x):
    y = m.fc(x).clone()
    y[:, 0] *= 2
    y[..., 1:3] += y[..., :1].detach().clone()
    y.transpose(0, 1)[-1].mul_(3)
    return y.square().mean()


def attention(m, x):
    print(
        "The shape is",
        x.shape,
    )
    torch._assert(x.ndim == 3, f"Three axes are needed, not {x.shape}")
    b, n, _ = x.shape
    q = (m.fc(x) + m.places.weight[:n]).view(b, n, 2, 2).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    return y.transpose(1, 2).contiguous().view(b * n, -1).square().mean()


FREE = {
    "mean": lambda m, x: m.fc(x).square().mean(),
    "len": lambda m, x: m.fc(x).square().sum() / len(x) / len(x[0]),
    "numel": lambda m, x: m.fc(x).square().sum() * (1 / x.numel()),
    "power": lambda m, x: (m.fc(x) * x.size(1) ** -0.5).square().mean(),
    "isinstance": lambda m, x: m.fc(x).mean() * (2 if isinstance(x.shape[1], int) else 1),
    "flatten": lambda m, x: m.fc(x).transpose(0, 1).flatten(0, 1).cumsum(0).mean(),
    "arange": lambda m, x: (m.fc(x) * torch.arange(x.shape[1])[:, None]).mean(),
    "tensor of sizes": lambda m, x: (m.fc(x) * torch.tensor([*x.shape, 2.5])).mean(),
    "halves": lambda m, x: m.fc(x)[:, : math.ceil(x.shape[1] / 2)].square().mean(),
    "cat": lambda m, x: torch.cat([m.fc(x), x, x[:, -1:]], 1).softmax(1)[:, 0].square().mean(),
    "last": lambda m, x: m.fc(x)[:, -1].square().mean(),
    "middle": lambda m, x: m.fc(x)[None, ..., x.shape[1] // 2, [0, 2]].square().mean(),
    "the middle in place": lambda m, x: (y := m.fc(x).clone(), y[:, x.shape[1] // 2].mul_(2))[
        0
    ].mean(),
    "take_along_dim": lambda m, x: m.fc(x).take_along_dim(x[:1].argsort(-2), -2).cumsum(1).mean(),
    "cell": lambda m, x: m.cell(m.fc(x[:, 0]))[1].square().mean(),
    "rms_norm": lambda m, x: F.rms_norm(m.fc(x), [4]).sin().mean(),
    "a distribution": lambda m, x: (
        -torch.distributions.Normal(m.fc(x), 1, False).log_prob(x[0]).mean()
    ),
    "pooling": lambda m, x: m.fc(F.max_pool1d(x.mT, 3, 2, 1).mT).sin().mean(),
    "in place": written_in_place,
    "attention": attention,
    "recurrent": lambda m, x: m.rnn(m.fc(x))[0].square().mean(),
    "convolution": lambda m, x: m.conv(m.fc(x).permute(0, 2, 1)).relu().square().mean(),
    "returned sizes": lambda m, x: (x.shape[1] * 2, len(x) / 2, x.shape, m.fc(x).mean()),
}


def layers():
    conv = nn.Conv1d(4, 3, 3, stride=2, padding=1)
    return {
        "cell": nn.LSTMCell(4, 3),
        "places": nn.Embedding(16, 4),
        "rnn": nn.GRU(4, 3, batch_first=True),
        "conv": conv,
    }


@pytest.mark.parametrize("name", FREE)
def test_three_traces_serve_all_sizes(name):
    compare(over_shapes(FREE[name], members=layers), traces=3)


@functools.cache
def table(length):
    return torch.linspace(0, 1, length)[:, None]


def by_class(size):
    match size:
        case int():
            return 2
    return 3


FIXING = {
    "its type": lambda m, x: m.fc(x).mean() * (2 if type(x.shape[1]) is int else 3),
    "a count's type": lambda m, x: m.fc(x).mean() * by_class(len(x[x > 0])),
    "a match": lambda m, x: m.fc(x).mean() * by_class(x.shape[1]),
    "a value's type": lambda m, x: m.fc(x).mean() * (2 if type(x.sum().item()) is float else 3),
    "range": lambda m, x: sum(m.fc(x[:, t]).square().mean() * t for t in range(x.shape[1])),
    "numpy": lambda m, x: m.fc(x).mean() * float(np.sqrt(x.shape[1])),
    "a key": lambda m, x: m.fc(x).mean() * {5: 2, 9: 3}.get(x.shape[1], 1),
    "a text": lambda m, x: m.fc(x).mean() * {"5": 2, "9": 3}.get(f"{x.shape[1]}", 1),
    "a cache": lambda m, x: (m.fc(x) * table(x.shape[1])).mean(),
    "squeeze": lambda m, x: m.fc(x).squeeze().softmax(0).square().mean(),
    "a draw before": lambda m, x: m.fc(x).mean() * random.random() * hash(x.shape[1]),
}


@pytest.mark.parametrize("name", FIXING)
def test_python_that_needs_a_number_gets_it(name):
    compare(over_shapes(FIXING[name]))


def test_the_type_of_a_setting_fixes_no_size():
    def forward(m, x):
        _, length, _ = x.shape
        scale = by_class(m.fc.in_features) if type(m.fc.out_features) is int else 1
        return m.fc(x).sum() * scale / length

    compare(over_shapes(forward), traces=3)


def test_a_branch_on_a_size_costs_one_trace_and_explain_names_it():
    def forward(m, x):
        is_long = len(x) > 6
        return m.fc(x).mean() * (2 if is_long is True else 1)

    step = compare(over_shapes(forward, [(n,) for n in (3, 4, 9, 6, 7, 2, 8, 1)]), traces=3)
    assert "The sizes do not meet 6 >= s0" in step.explain()
    assert "is_long = len(x) > 6" in step.explain()


def test_explain_says_why_sizes_stay_fixed():
    step = compare(over_shapes(FIXING["a key"], SHAPES[:3]))
    assert "symbols gave an error" in step.explain() and "unhashable" in step.explain()


def test_an_empty_batch_has_a_trace_of_its_own():
    compare(over_shapes(lambda m, x: m.fc(x).sum(), [(3,), (4,), (0,), (5,), (0,)]), traces=3)


@pytest.mark.parametrize("batching", [{"iterations": 2}, {"accumulation": 2}])
def test_micro_batches_vary_too(batching):
    def script(wrap, _):
        step = wrap(model := net(attention, **layers()), **batching)
        for rows, length in SHAPES:
            step(torch.randn(2 * rows, length, 4))
        return dict(model.state_dict())

    compare(script, traces=3)


@pytest.mark.parametrize(
    "make",
    [
        lambda b, n, d: torch.randn(b, 12, d)[:, :n],
        lambda b, n, d: torch.randn(n, b, d).transpose(0, 1),
        lambda b, n, d: torch.randn(n, d).expand(b, n, d),
    ],
)
def test_arguments_may_be_views(make):
    def forward(m, x):
        return m.fc(x.reshape(-1, 4)).cumsum(0).mean()

    compare(over_shapes(forward, make=make), compiles=3, traces=3)


def test_a_write_shows_where_a_size_of_one_spares_the_copy():
    def forward(m, x):
        y = m.fc(x).clone()
        y.transpose(0, 1).contiguous().mul_(2)
        return y.square().mean()

    compare(over_shapes(forward))


def test_sizes_that_were_equal_by_chance_may_part():
    def script(wrap, _):
        step = wrap(net(lambda m, x, y: (m.fc(x) @ y.T).square().mean()))
        return [
            step(torch.randn(a, 4), torch.randn(b, 4)) for a, b in [(2, 2), (3, 3), (3, 5), (4, 4)]
        ]

    compare(script, traces=3)


def test_a_size_that_broadcast_once_need_not_again():
    def script(wrap, _):
        step = wrap(net(lambda m, x, y: (m.fc(x) * y).square().mean()))
        pairs = [(2, 2), (3, 3), (4, 1), (1, 5), (6, 6), (1, 1), (2, 1)]
        return [step(torch.randn(a, 4), torch.randn(b, 4)) for a, b in pairs]

    compare(script)


def test_sizes_that_misfit_give_pytorchs_complaint_and_change_nothing():
    step = tilegrad.trainingModel(model := net(lambda m, x, y: (m.fc(x) * y).mean()))
    for n in (2, 3):
        step(torch.ones(n, 4), torch.ones(n, 4))
    before = model.fc.weight.detach().clone()
    with pytest.raises(tilegrad.Error, match=r"broadcast|must match"):
        step(torch.ones(5, 4), torch.ones(6, 4))
    assert model.fc.weight.equal(before)
    step(torch.ones(7, 4), torch.ones(7, 4))
    assert counts(step) == (2, 2)


def test_what_forward_stores_has_the_sizes_of_each_call():
    def forward(m, x):
        m.shapes.append(x.shape)
        m.rows, m.features = len(x), m.fc(x)
        return x.mean() * m.fc.bias.sum()

    def script(wrap, _):
        step, seen = wrap(model := net(forward, shapes=[])), []
        for shape in SHAPES:
            step(torch.randn(*shape, 4))
            seen.append((model.rows, model.features.detach()))
            assert type(model.rows) is int and type(model.shapes[-1]) is torch.Size
        return seen, model.shapes

    compare(script)


def test_built_in_functions_are_themselves_again():
    before = len, isinstance
    compare(over_shapes(FREE["len"], SHAPES[:2]))
    assert (len, isinstance) == before and type(len) is type(abs)


def test_a_tensor_that_forward_stores_and_then_reads_costs_no_trace():
    def forward(m, x):
        m.weights = m.fc(x).softmax(1)
        return (m.weights * x).mean()

    compare(over_shapes(forward), traces=3)


def test_the_shape_of_what_the_last_call_stored_is_followed():
    def forward(m, x):
        rows, m.last = len(m.last), x * 2
        return m.fc(x).mean() * rows

    compare(over_shapes(forward, members=lambda: {"last": torch.ones(2)}))


@pytest.mark.parametrize(
    ("forward", "compiles"),
    [
        (
            lambda m, x, n: (
                torch.zeros(n, 4).index_add(0, torch.arange(8) % n, m.fc(x)).sin().sum()
            ),
            2,
        ),
        (lambda m, x, n: m.fc(x)[n - 1 :].mean() * (2 if n > 4 else 1), 3),
        (lambda m, x, n: sum(m.fc(x[i]).sum() for i in range(n)), 5),
    ],
)
def test_an_integer_argument_may_be_a_size(forward, compiles):
    def script(wrap, x):
        step = wrap(net(forward))
        return [step(x, n) for n in (3, 4, 5, 1, 6, 4)]

    compare(script, compiles)


def test_an_operator_of_the_users_own_takes_any_size():
    @torch.library.custom_op("sizes::squared_twice", mutates_args=())
    def squared_twice(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x * x] * 2)

    squared_twice.register_fake(lambda x: x.new_empty(2 * x.shape[0], *x.shape[1:]))
    squared_twice.register_autograd(
        lambda context, g: 2 * sum(g.chunk(2)) * context.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    compare(over_shapes(lambda m, x: squared_twice(m.fc(x)).mean()), traces=3)
