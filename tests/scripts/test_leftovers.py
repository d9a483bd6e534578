"""What `forward` leaves in Python's objects is there after each call, as real tensors."""

import collections
import functools
import gc
import warnings

import pytest
import torch
import torch.nn.utils.prune
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

import tilegrad
from judges import batched
from tests.scripts.both_ways import as_eager, compare, net
from tilegrad import eager

LAST = None
BATCHINGS = pytest.mark.parametrize("counts", [(1, 1), (2, 1), (2, 2)], ids=str)


def keeping(keep, **members):
    def forward(m, x):
        keep(m, (h := m.fc(x)).detach())
        return h.square().mean()

    return net(forward, **members)


def in_a_global(m, h):
    global LAST
    LAST = h


KEEPERS = {
    "attribute": (lambda m, h: setattr(m, "last", h.std()), lambda m: m.last),
    "nested": (lambda m, h: setattr(m, "last", {"h": [h, 1]}), lambda m: m.last),
    "buffer": (lambda m, h: m.register_buffer("last", h * 2), lambda m: m.last),
    "global": (in_a_global, lambda m: LAST),
    "class": (lambda m, h: setattr(type(m), "last", h), lambda m: m.last),
    "key": (lambda m, h: m.table.update(h=h), lambda m: m.table),
    "appended": (lambda m, h: m.log.append((h.sum(), len(h))), lambda m: list(m.log)),
    "in a list in a dict": (lambda m, h: m.logs["h"].append(h), lambda m: list(m.logs["h"])),
    "constant": (lambda m, h: setattr(m, "last", len(h)), lambda m: m.last),
}


@BATCHINGS
@pytest.mark.parametrize("name", KEEPERS)
def test_what_is_left_for_logging(name, counts):
    keep, read = KEEPERS[name]

    def script(wrap, x):
        model, seen = keeping(keep, table={}, log=[], logs={"h": []}), []
        step = wrap(model, *counts)
        for i in range(4):
            step(x * i)
            seen.append(torch.utils._pytree.tree_map(lambda y: y, read(model)))
        return seen

    compare(script, compiles=2, traces=2)


def recurrent(m, x):
    y, (h, c) = m.rnn(m.fc(x), m.hidden)
    m.hidden = h.detach(), c.detach()
    return y.square().mean()


@BATCHINGS
def test_a_recurrent_state(counts):
    def script(wrap, x):
        model = net(recurrent, rnn=nn.LSTM(4, 3), hidden=(torch.zeros(1, 3), torch.zeros(1, 3)))
        step, states = wrap(model, *counts), []
        for i in range(5):
            step(x)
            states.append(model.hidden)
            if i == 2:
                model.hidden = tuple(map(torch.ones_like, model.hidden))
        return states, model.state_dict()

    compare(script, compiles=1, traces=1)


@as_eager(compiles=2, traces=2)
def test_a_recurrent_state_that_starts_as_none(wrap, x):
    step = wrap(model := net(recurrent, rnn=nn.LSTM(4, 3), hidden=None))
    for model.hidden in (None, None):
        losses = [step(x).item() for _ in range(3)]
    return losses, model.hidden


@pytest.mark.parametrize(
    ("hidden", "options", "phrase"),
    [
        (None, batched(2), r"(?s)reads and then changes Net.hidden.*test_leftovers.py"),
        ((torch.zeros(1, 3), torch.zeros(1, 3)), batched(1, 1, 2), "replicas would each need"),
    ],
)
def test_a_state_that_micro_batches_cannot_hand_on_is_refused(hidden, options, phrase):
    model = net(recurrent, rnn=nn.LSTM(4, 3), hidden=hidden)
    with pytest.raises(tilegrad.Error, match=phrase):
        tilegrad.trainingModel(model, options)(torch.ones(2, 4))
    assert model.hidden is hidden


@BATCHINGS
def test_buffers_that_are_assigned_leave_the_old_tensors_alone(counts):
    def forward(m, x):
        m.mean, m.old = 0.5 * m.mean + x.mean(0), m.mean
        return (m.fc(x) - m.old).square().mean()

    def script(wrap, x):
        model = net(forward)
        model.register_buffer("mean", torch.ones(4)), model.register_buffer("old", torch.zeros(4))
        step = wrap(model, *counts)
        return [(model.mean, step(x).detach(), model.old) for _ in range(3)]

    compare(script, compiles=1, traces=1)


@as_eager(compiles=3)
def test_a_memory_of_the_latest_batches(wrap, x):
    def forward(m, x):
        m.memory.append(x.mean(0))
        return (m.fc(x) * sum(m.memory)).square().mean()

    step = wrap(model := net(forward, memory=collections.deque(maxlen=2)))
    return [step(x + i).item() for i in range(6)], list(model.memory)


@as_eager()
def test_a_view_of_a_weight_or_an_argument_stays_one(wrap, x):
    def forward(m, x):
        m.row, m.given, m.first = m.fc.weight.detach()[1], x, x[0]
        return m.fc(x).square().mean()

    (step := wrap(model := net(forward)))(x), step(y := x * 2)
    y += 1
    return model.row, model.given is y, model.first


def lazy_table(m):
    if m.table is None:
        m.table = torch.arange(4).cos()
    return m.table


@BATCHINGS
@pytest.mark.parametrize("cache", [None, functools.cache, functools.lru_cache(2)])
def test_a_table_is_made_once(cache, counts):
    def script(wrap, x):
        table = cache(lambda m: torch.arange(4).cos()) if cache else lazy_table
        step = wrap(
            model := net(lambda m, x: m.fc(x * table(m)).square().mean(), table=None), *counts
        )
        return step(x).item(), step(x).item(), step(x[:4]).item(), model(x).item(), table(model)

    compare(script)


def initialised_by_data(m, x):
    if not m.is_ready:
        m.fc.bias.data.copy_(-x.mean(0))
        m.is_ready = True
    return m.fc(x).square().mean()


@as_eager(compiles=2, traces=2)
def test_a_first_call_that_differs(wrap, x):
    step = wrap(model := net(initialised_by_data, is_ready=False))
    return [step(x).item() for _ in range(3)], model.is_ready


def test_that_is_refused_among_micro_batches():
    with pytest.raises(tilegrad.Error, match=r"reads and then changes Net\.is_ready"):
        tilegrad.trainingModel(net(initialised_by_data, is_ready=False), batched(2))(
            torch.ones(2, 4)
        )


@as_eager()
def test_a_flag_is_assigned_again_after_the_host_cleared_it(wrap, x):
    step = wrap(model := keeping(lambda m, h: setattr(m, "is_dirty", True), is_dirty=True))
    step(x)
    model.is_dirty = False
    step(x)
    return model.is_dirty


@as_eager()
def test_forward_freezes_a_weight_for_good(wrap, x):
    step = wrap(model := net(lambda m, x: m.fc.bias.requires_grad_(False).sum() + m.fc(x).sum()))
    return step(x), model.fc.bias.requires_grad, step(x), model.state_dict()


@pytest.mark.parametrize(
    "wrap_weight",
    [
        lambda fc: nn.utils.prune.l1_unstructured(fc, "weight", 2),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_a_weight_that_a_hook_computes(wrap_weight):
    def script(wrap, x):
        with warnings.catch_warnings(action="ignore"):
            wrap_weight((model := keeping(lambda m, h: None)).fc)
        step = wrap(model)
        return [(step(x).item(), model.fc.weight.detach()) for _ in range(4)]

    compare(script, compiles=1, traces=2)


@as_eager(compiles=1, traces=1)
def test_a_batch_is_edited_and_returned(wrap, x):
    def forward(m, batch):
        batch["h"] = m.fc(batch.pop("x"))
        return batch, batch["h"].square().mean()

    step, batches = wrap(net(forward)), [{"x": x * i, "n": 1} for i in range(3)]
    return [step(batch)[0] is batch for batch in batches], batches


def test_a_language_model_generates_with_its_cache():
    config = transformers.GPT2Config(
        n_embd=8, n_layer=1, n_head=2, vocab_size=50, initializer_range=1.0
    )
    model, found = transformers.GPT2LMHeadModel(config).eval(), []
    for run in (model, tilegrad.inferenceModel(model)):
        cache, tokens = transformers.DynamicCache(config=config), [torch.tensor([[1, 2]])]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for _ in range(3):
                result = run(input_ids=tokens[-1], past_key_values=cache)
                tokens.append(result.logits[:, -1:].argmax(-1))
        found.append((tokens, result.logits, cache.layers[0].keys, result.past_key_values is cache))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@BATCHINGS
def test_a_library_installs_its_hooks_in_the_first_call(counts):
    def script(wrap, x):
        sizes = {
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "vocab_size": 9,
        }
        bert = transformers.BertModel(transformers.BertConfig(intermediate_size=8, **sizes)).eval()
        model = net(
            lambda m, ids: (
                torch.stack(m.bert(ids, output_hidden_states=True).hidden_states).sin().mean()
            ),
            bert=bert,
        )
        step, ids = wrap(model, *counts), torch.randint(9, (4, 5))
        return [step(ids).item() for _ in range(3)], model(ids).item()

    compare(script, compiles=1, traces=2)


@pytest.mark.parametrize(
    "keep",
    [
        lambda m, h: setattr(m, "later", lambda: h),
        lambda m, h: m.seen.add(h),
        lambda m, h: m.cached(h),
        lambda m, h: (setattr(m, "last", h), m.log.append(h), h.item()),
    ],
)
def test_no_stand_in_stays_after_a_refusal(keep):
    model = keeping(keep, seen=set(), log=[], cached=functools.cache(lambda h: h + 1))
    before = dict(vars(model))
    with pytest.raises(tilegrad.Error, match=r"test_leftovers\.py"):
        tilegrad.inferenceModel(model)(torch.ones(2, 4))
    assert vars(model).keys() == before.keys()
    assert not (model.seen or model.log or model.cached.cache_info().currsize)


def test_compiling_and_a_failed_step_leave_nothing():
    def forward(m, x, labels):
        m.last = m.norm(x)
        assert tilegrad.isRunningOnIpu()
        return nn.functional.cross_entropy(m.last, labels)

    model = net(forward, norm=nn.BatchNorm1d(2))
    weight, batch = model.norm.weight, (torch.randn(4, 2), torch.full((4,), 2))
    (step := tilegrad.trainingModel(model)).compile(*batch)
    with pytest.raises(tilegrad.Error, match="out of range"):
        step(*batch)
    assert not hasattr(model, "last") and not tilegrad.isRunningOnIpu()
    assert model.norm.weight is weight and model.norm.num_batches_tracked == 0


def test_an_executor_keeps_no_stand_in_alive():
    def fakes():
        gc.collect()
        return sum(type(x) is FakeTensor for x in gc.get_objects())

    before, model = (
        fakes(),
        net(lambda m, batch: recurrent(m, batch.pop("x")), rnn=nn.LSTM(4, 3), hidden=None),
    )
    (step := tilegrad.trainingModel(model))({"x": torch.ones(2, 4)})
    assert fakes() == before and step.isCompiled()


def test_the_same_holds_without_pytorch():
    class Smoothing(eager.nn.Linear):
        mean, gain = 0, 1

        def forward(self, x):
            self.mean = self.mean / 2 + x.mean()
            return super().forward(x).sum() * 0 + self.mean * self.gain

    step = tilegrad.trainingModel(model := Smoothing(1, 1))
    assert [step(eager.ones(1)).item() for _ in range(3)] == [1, 1.5, 1.75]
    model.gain = 2
    assert step(eager.ones(1)).item() == 3.75 and model.mean.item() == 1.875
