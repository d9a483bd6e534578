"""What a model says about the values that its backward pass needs: checkpoints and hooks."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import tilegrad
from judges import Model, Twins, check_training

both_forms = pytest.mark.parametrize("reentrant", [False, True])


def blocks(*middle):
    layers = [nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4)]
    return nn.Sequential(*layers)


def repeated(step, *args):
    """The modules of the steps that the backward pass repeats."""
    text = dict(step.compilationStages(*args))["update"]
    return {line.partition("# recomputation")[2].strip() for line in text.splitlines()} - {""}


@both_forms
def test_only_the_inside_is_computed_again(reentrant):
    def forward(m, x):
        return m.c(checkpoint(m.b, m.a(x), use_reentrant=reentrant)).square().mean()

    twins = check_training(Model(forward, a=blocks(), b=blocks(), c=blocks()), torch.randn(3, 4))
    assert repeated(twins.step, torch.randn(3, 4)) == {"b.0", "b.1"}


@both_forms
def test_effects_happen_as_often_as_in_eager(reentrant):
    def forward(m, x):
        def twice(h):
            h = checkpoint_sequential(m.b, 2, m.norm(h), use_reentrant=reentrant)
            m.count += 1
            return h.sin()

        return checkpoint(twice, m.a(x), use_reentrant=reentrant).square().mean()

    layers = {"a": blocks(), "b": blocks(nn.BatchNorm1d(4)), "norm": nn.BatchNorm1d(4)}
    check_training(Model(forward, {"count": torch.zeros(())}, **layers), torch.randn(5, 4))


@both_forms
def test_what_leaves_by_a_side_door_has_eagers_gradient(reentrant):
    def forward(m, x):
        def part(h):
            penalties.append((h := m.b(h)).square().mean())
            return h.sin()

        penalties = []
        return checkpoint(part, m.a(x), use_reentrant=reentrant).mean() + penalties[0]

    check_training(Model(forward, a=blocks(), b=blocks()), torch.randn(3, 4))


@both_forms
def test_dropout_keeps_its_mask(reentrant):
    def trained(call):
        torch.manual_seed(0)
        model = Model(lambda m, x: call(m.b, m.a(x)).sum(), a=blocks(), b=blocks(nn.Dropout()))
        tilegrad.trainingModel(model, tilegrad.Options().randomSeed(1))(torch.randn(8, 4))
        return model.state_dict()

    assert_close(trained(partial(checkpoint, use_reentrant=reentrant)), trained(lambda f, x: f(x)))


@both_forms
@pytest.mark.parametrize(
    ("layer", "phrase"),
    [
        (nn.Dropout, "Leave preserve_rng_state on"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), "which has changed"),
    ],
)
def test_a_function_that_would_run_differently_is_refused(layer, phrase, reentrant):
    def forward(m, x):
        return checkpoint(m.b, m.a(x), use_reentrant=reentrant, preserve_rng_state=False).sum()

    with pytest.raises(tilegrad.Error, match=f"(?s){phrase}.*test_saving"):
        tilegrad.trainingModel(Model(forward, a=blocks(), b=blocks(layer())))(torch.randn(3, 4))


def test_gradient_checkpointing_of_hugging_face():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=8, **sizes))
    llama.gradient_checkpointing_enable()
    model = Model(lambda m, ids: m.llama(ids, labels=ids, use_cache=False).loss, llama=llama)
    twins = check_training(model, ids := torch.randint(9, (2, 5)), steps=2)
    modules = repeated(twins.step, ids)
    assert modules and all(name.startswith("llama.model.layers.0") for name in modules)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * 3


LOSSLESS = [
    save_on_cpu,
    partial(save_on_cpu, pin_memory=True),
    partial(saved_tensors_hooks, lambda x: [x.detach().double()], lambda kept: kept[0].float()),
]
LOSSY = [
    partial(saved_tensors_hooks, lambda x: x.bfloat16(), lambda x: x.float()),
    partial(saved_tensors_hooks, lambda x: x.clamp(-100, 100), lambda x: x),
    partial(saved_tensors_hooks, lambda x: x.detach().numpy().round(), torch.from_numpy),
]


def under(hooks, body):
    def forward(m, x):
        with hooks():
            y = body(m, x)
        return y.sum()

    return Model(forward, a=blocks())


@pytest.mark.parametrize("hooks", LOSSLESS)
def test_hooks_that_lose_nothing_are_accepted(hooks):
    def body(m, x):
        return Square.apply(checkpoint(m.a, m.a(x), use_reentrant=False))

    check_training(under(hooks, body), torch.randn(3, 4), steps=2)


@pytest.mark.parametrize("hooks", LOSSY)
@pytest.mark.parametrize("body", [lambda m, x: m.a[0](x), lambda m, x: Square.apply(m.a[0].bias)])
def test_other_hooks_are_refused(hooks, body):
    with pytest.raises(tilegrad.Error, match=r"(?s)saved_tensors_hooks.*test_saving"):
        tilegrad.trainingModel(under(hooks, body))(torch.randn(3, 4))


def test_hooks_around_the_call_count_too():
    twins, x = Twins(Model(lambda m, x: m.a(x).sum(), a=blocks())), torch.randn(3, 4)
    for _ in range(2):
        with save_on_cpu():
            twins.check(x)
    assert "Program 2" not in twins.step.explain()
    with LOSSY[0](), pytest.raises(tilegrad.Error, match="saved_tensors_hooks"):
        twins.step(x)


def test_a_write_that_hooks_hide_from_autograd_is_refused():
    model = under(save_on_cpu, lambda m, x: m.a(x).exp().mul_(2))
    with pytest.raises(tilegrad.Error, match="unseen by autograd"):
        tilegrad.trainingModel(model)(torch.randn(3, 4))
