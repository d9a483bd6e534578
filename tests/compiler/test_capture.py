"""What tracers tend to lose: gradient stops, custom gradients, writes and aliases."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilegrad
from judges import Model, Twins, check_training, sgd
from tilegrad_compiler.capture.pytorch import private


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g


class ScaledExp(torch.autograd.Function):
    """Saves its output, takes a non-tensor, and returns an integer tensor too."""

    @staticmethod
    def forward(ctx, factor, x):
        y, sign = x.exp(), (x > 0).long()
        ctx.factor = factor
        ctx.save_for_backward(y)
        ctx.mark_non_differentiable(sign)
        return y, sign

    @staticmethod
    def backward(ctx, g, _):
        return None, g * ctx.saved_tensors[0] * ctx.factor


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return g * 5


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return -g


round_through = RoundThrough.apply  # bound before any trace


def detached(m, x):
    return m.w * m.w.detach() * m.w.data


def under_no_grad(m, x):
    with torch.no_grad():
        factor, row = m.w * 1, m.w[0]
    return m.w * factor * row


def written_under_no_grad(m, x):
    y = m.w + x
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return y * y


def row_written_under_no_grad(m, x):
    y = m.w + x
    with torch.no_grad():
        y[0] += 1
    return y.mul_(2).sin()


def written_through_data(m, x):
    y = m.w + x
    y.data.mul_(3)
    y.detach()[0] += 1
    return y * y


def data_assigned(m, x):
    y = m.w + x
    y.data = y.data.sign()
    return y * m.w


def data_swapped_and_restored(m, x):
    old, row = m.w.data, m.w.detach()[0]
    m.w.data = old.sign()
    y = F.linear(x * m.w[0], m.w.clone()) @ (old * row)
    m.w.data = old
    return y


def data_of_a_view_assigned(m, x):
    y = m.w + x
    row = y[0]
    row.data = row.data.sign()
    return y * row


def data_written_after_a_use_that_keeps_nothing(m, x):
    y = m.w * x + m.w.clone().square()
    m.w.data.mul_(0.5)
    return y


def data_of_statistics_written(m, x):
    mean, variance = torch.zeros(3), torch.ones(3)
    y = F.batch_norm(m.w + x, mean, variance, training=True, eps=0.1)
    mean.data.mul_(2)
    return y + mean


def detached_in_place(m, x):
    y, z = m.w * x, m.w + x
    earlier = y * 2
    y.detach_()
    return y * earlier * torch.detach_(z)


def frozen_for_a_while(m, x):
    before = m.w.sin()
    during = m.requires_grad_(False).w * x
    return before + during * m.requires_grad_(True).w


def deep_copied(m, x):
    return copy.deepcopy(m.w) * m.w * copy.deepcopy([x])[0]


def written_for_each(m, x):
    rows = [m.w[0] + 1, m.w[1] * 2]
    torch._foreach_add_(rows, [x[0], x[1]], alpha=0.5)
    torch._foreach_addcmul_(rows, list(x), list(x), [2, 3])
    return torch.stack(torch._foreach_lerp(rows, list(m.w), 0.3))


def moved_to_where_it_is(m, x):
    with torch.random.fork_rng():
        return m.to(x.device).float().w * x


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, g, h):
        return g * (2 if h is None else 7)


def unused_output_without_zeros(m, x):
    return Twice.apply(m.w * x)[0]


def parameter_clamped(m, x):
    with torch.no_grad():
        m.w.clamp_(-0.3, 0.3)
    return m.w * x * m.w


def written_through_views(m, x):
    y = m.w * x
    column, flat = y[:, 1], y.view(-1)
    y.t()[1:, 0] += m.w[0, 1:]
    flat[::2] *= 2
    y[1].zero_()
    return y + column[:, None] + flat.view(2, 3)


def written_below_an_expansion(m, x):
    y = m.w[0] * x[0]
    y.expand(2, 3)[1].mul_(m.w[1])
    return y


def written_to_a_split(m, x):
    y = m.w * x
    y.unsqueeze_(0)
    y[..., 1:].mul_(x[:, :2])
    return torch.cat(y.split(2, -1)[::-1], -1)


def written_to_unsafe_pieces(m, x):
    y = m.w * x
    first, second = y.unsafe_split(2, 1)
    return (first.sigmoid_() * second.tanh_()).sum() + y


def written_above_unsafe_pieces(m, x):
    y = m.w * x
    first, second = torch.unsafe_chunk(input=y, chunks=2, dim=0)
    y.mul_(2)
    return first * second + y


def written_by_mask(m, x):
    y = m.w * x
    y[x > 0] = 0.5
    y[torch.tensor([True, False])] += m.w[1]
    return y


def written_to_out(m, x):
    y = torch.empty(0)
    torch.add(x, 1, out=y)
    return m.w * y


def hooked(m, x):
    y = m.w * x
    earlier, same = y.sin(), y.view_as(y)
    y.register_hook(lambda g: g * x)
    y.register_hook(lambda g: g * 100).remove()
    same.register_hook(lambda g: g.clamp(-0.1, 0.1))
    return earlier + y * same


def custom_functions(m, x):
    y, sign = ScaledExp.apply(0.5, m.w * x)
    return round_through(3 * m.w) * y + sign * DoubleInPlace.apply(m.w + x) + Reverse.apply(m.w)


def gradient_penalty(m, x):
    x = x.clone().requires_grad_()
    y = ScaledExp.apply(0.5, torch.tanh(m.w * x))[0]
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (constant,) = torch.autograd.grad(y, m.w, x, retain_graph=True)
    return slope * slope + constant * y


def checkpointed(m, x):
    def part(y):
        return (y * m.w).sin()

    y = checkpoint(part, x, use_reentrant=False)
    return checkpoint(part, y, use_reentrant=True)


def known_values(m, x):
    count = int(torch.arange(4).sum()) + sum(torch.tensor([1, 2]).tolist())
    return m.w * x * count if torch.ones(2).all() else m.w


@pytest.mark.parametrize(
    "body",
    [
        detached,
        under_no_grad,
        written_under_no_grad,
        row_written_under_no_grad,
        written_through_data,
        data_assigned,
        moved_to_where_it_is,
        unused_output_without_zeros,
        detached_in_place,
        frozen_for_a_while,
        deep_copied,
        written_for_each,
        data_swapped_and_restored,
        data_of_a_view_assigned,
        data_written_after_a_use_that_keeps_nothing,
        data_of_statistics_written,
        parameter_clamped,
        written_through_views,
        written_below_an_expansion,
        written_to_a_split,
        written_to_unsafe_pieces,
        written_above_unsafe_pieces,
        written_by_mask,
        written_to_out,
        hooked,
        custom_functions,
        gradient_penalty,
        checkpointed,
        known_values,
    ],
)
def test_matches_eager(body):
    def forward(m, x):
        y = body(m, x)
        return y, (y * torch.arange(6).cos().view(2, 3)).mean()

    twins = Twins(Model(forward, w=torch.randn(2, 3)))
    for _ in range(3):
        twins.check(torch.randn(2, 3))


@pytest.mark.parametrize("flag", [False, True])
def test_forward_decides_whether_a_weight_trains(flag):
    def forward(m, x):
        early = m.w * x if m.w.requires_grad and not flag else 0
        return (m.w.requires_grad_(flag) * m.v * x + early * 0 * m.v).sum()

    model = Model(forward, w=torch.ones(2), v=torch.ones(2))
    model.w.requires_grad_(not flag)
    check_training(model, torch.randn(2), make_optimizer=torch.optim.AdamW)


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, x: m.linear(x),
        lambda m, x: m.linear(x.transpose(0, 1)),
        lambda m, x: m.gru(x)[0],
        lambda m, x: m.gru(x)[1],
        lambda m, x: F.pad(m.linear(x), (1, -1)),
        lambda m, x: F.dropout(m.linear(x)[0], 0.0),
        lambda m, x: F.scaled_dot_product_attention(m.linear(x), x, x[..., :2]),
        lambda m, x: F.cross_entropy(m.linear(x), torch.ones(2, 3).long(), reduction="none"),
    ],
)
def test_the_result_of_a_coarse_call_can_be_written_to(layer):
    def forward(m, x):
        return layer(m, x).sub_(0.1).relu_().square().sum()

    model = Model(forward, linear=nn.Linear(3, 3), gru=nn.GRU(3, 2, batch_first=True))
    check_training(model, torch.randn(2, 4, 3))


def test_detach_by_hand():
    model = Model(lambda m: m.w * m.w.detach(), w=torch.tensor(3.0))
    tilegrad.trainingModel(model, optimizer=sgd(model.parameters()))()
    assert model.w.item() == pytest.approx(2.7)


def test_functions_that_go_past_apply_are_traced_too(monkeypatch):
    """As those do that were bound to a name before the trace, since PyTorch 2.14."""
    wrapping = private.wrapping_functions

    def every_other_call(wrapper):
        def apply(kind, run, *args):
            is_from_the_model = sys._getframe(2).f_globals is globals()
            return run(*args) if is_from_the_model else wrapper(kind, run, *args)

        return wrapping(apply)

    monkeypatch.setattr(private, "wrapping_functions", every_other_call)
    for body in (custom_functions, gradient_penalty):
        model = Model(lambda m, x, body=body: body(m, x).sin().sum(), w=torch.randn(2, 3))
        check_training(model, torch.randn(2, 3))


def test_custom_backward_by_hand():
    model = Model(lambda m: (round_through(m.w) - 1) ** 2, w=torch.tensor(0.3))
    tilegrad.trainingModel(model, optimizer=sgd(model.parameters()))()
    assert model.w.item() == pytest.approx(0.5)


def layers():
    body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return Model(lambda m, x: m.body(x).square().sum(), body=body)


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda m: m.body[0].weight.register_hook(lambda g: g.clamp(-0.01, 0.01)),
        lambda m: m.body[0].register_forward_hook(lambda _, inputs, y: y * 2),
        lambda m: m.body[2].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
        lambda m: m.body[2].register_full_backward_hook(lambda _, gx, gy: (gx[0] * gy[0].sum(),)),
        lambda m: m.body[1].register_full_backward_pre_hook(lambda _, gy: (-gy[0],)),
    ],
)
def test_a_hook_counts_from_the_call_after_it_is_added(add_hook):
    twins = check_training(layers(), torch.randn(5, 3), steps=1)
    twins.both(add_hook)
    twins.check(torch.randn(5, 3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("add_hook", "phrase"),
    [
        (lambda m: m.body[1].register_backward_hook(lambda *_: None), "autograd node Tanh"),
        (lambda m: m.body[0].bias.register_post_accumulate_grad_hook(print), "post_accumulate"),
    ],
)
def test_a_hook_that_cannot_be_carried_is_refused(add_hook, phrase):
    add_hook(model := layers())
    with pytest.raises(tilegrad.Error, match=phrase):
        tilegrad.trainingModel(model)(torch.randn(5, 3))
    (step := tilegrad.trainingModel(model := layers()))(x := torch.randn(5, 3))
    add_hook(model)
    with pytest.raises(tilegrad.Error, match=phrase):
        step(x)


def test_tied_weights_stay_one():
    def forward(m, ids):
        return F.cross_entropy(m.head(m.tokens(ids)).flatten(0, 1), ids.flatten())

    model = Model(forward, tokens=nn.Embedding(11, 4), head=nn.Linear(4, 11, bias=False))
    model.head.weight = model.tokens.weight
    twins = check_training(model, torch.randint(11, (2, 5)), make_optimizer=torch.optim.Adam)
    assert model.head.weight is model.tokens.weight
    assert len(twins.optimizer.state) == 1


def test_a_weight_held_by_a_closure_trains():
    weight = nn.Parameter(torch.tensor(3.0))
    model = Model(lambda m: weight * weight, w=weight)
    tilegrad.trainingModel(model, optimizer=sgd([weight]))()
    assert weight.item() == pytest.approx(2.4)


def test_buffers_are_written_and_assigned():
    def forward(m, x):
        m.count += 1
        m.queue = torch.cat([m.queue[2:], x])
        m.old, m.new = m.new, m.old
        return (m.w * m.queue.sum() * m.count + m.old).sum()

    pair = {"old": torch.ones(2), "new": torch.zeros(2)}
    buffers = {"count": torch.tensor(0), "queue": torch.zeros(4), **pair}
    twins = Twins(Model(forward, buffers, w=torch.randn(2)))
    for _ in range(3):
        twins.check(torch.randn(2))
    assert twins.model.count == 3


def test_running_statistics_by_hand():
    model = Model(lambda m, x: m.norm(x).sum(), norm=nn.BatchNorm1d(1))
    tilegrad.trainingModel(model)(torch.arange(4.0)[:, None])
    assert model.norm.running_mean.item() == pytest.approx(0.15)
    assert model.norm.running_var.item() == pytest.approx(1.0667, abs=1e-4)
    assert model.norm.num_batches_tracked == 1


@pytest.mark.parametrize(
    "read", [lambda x: x.item(), lambda x: 2 if x > 0 else 3, lambda x: x.tolist(), float]
)
def test_on_an_ipu_reading_a_value_names_the_line(read):
    model = Model(lambda m, x: m.w * read(x), w=torch.ones(()))
    with pytest.raises(tilegrad.Error, match="only supported in eager mode") as caught:
        tilegrad.trainingModel(model, tilegrad.Options().useIpuModel(True))(torch.tensor(2.0))
    assert "test_capture.py" in caught.value.location and "torch.where" in caught.value.message


def test_all_unsupported_operators_are_listed_with_their_lines():
    def forward(m):
        inverse = torch.linalg.pinv(m.w)
        return torch.linalg.qr(inverse).R.sum()

    with pytest.raises(tilegrad.Error, match="Unsupported ops found in compiled model") as caught:
        tilegrad.trainingModel(Model(forward, w=torch.eye(2)))()
    for phrase in ("aten::linalg_pinv", "aten::linalg_qr", "inverse = torch.linalg.pinv(m.w)"):
        assert phrase in str(caught.value)


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (lambda m, x: m.w.sum().backward(), "cannot be called explicitly"),
        (lambda m, x: (m.outside * x).sum(), "computed from weights outside"),
    ],
)
def test_refusals(forward, phrase):
    model = Model(forward, w=torch.ones(2))
    model.outside = model.w * 2
    with pytest.raises(tilegrad.Error, match=phrase):
        tilegrad.trainingModel(model)(torch.ones(2))
