"""The CPU's own nodes are operators like any other, so passes and checks may follow them."""

import copy
from functools import wraps

import pytest
import torch
from torch import nn

import tilegrad
from graph_checks import verify_graph
from graphs import build
from judges import Model, Twins, check_training, regression
from tilegrad.backends.cpu import backend, forgetting
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import GraphValue
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.passes.cleanup import merge_common_subexpressions, name_outputs_directly
from tilegrad_compiler.passes.pipeline import CLEAN_UP

STAGES = ["forget_cheap_values", "use_native_kernels", "fuse_elementwise", "write_state_in_place"]


def forward(m, x):
    first = m.first.clone()  # a swap, which needs copies of the state
    m.first.copy_(m.second)
    m.second.copy_(first)
    return m.lstm(m.body(x).mean(-1))[0].tanh().square().mean()


def trained(model, x):
    step = tilegrad.trainingModel(model := copy.deepcopy(model))
    return step.compilationStages(x)[-1][1], [step(x), step(x), step(x)], model.state_dict()


@pytest.mark.parametrize("stage", STAGES)
def test_cleaning_up_later_changes_nothing(stage, monkeypatch):
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 0)
    body = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3))
    model, x = Model(forward, body=body, lstm=nn.LSTM(26, 3)), torch.randn(2, 4, 30, 30)
    model.register_buffer("first", torch.zeros(2, 3, dtype=torch.int64))
    model.register_buffer("second", torch.ones(2, 3, dtype=torch.int64))
    graph, *expected = trained(model, x)
    for sign in ("# recomputation", "rectifies=1", "Fused", "RecurrenceGrad", "InPlace", "Assign"):
        assert sign in graph

    @wraps(run := getattr(backend, stage))
    def then_clean_up(graph):
        for each in (run, *CLEAN_UP, name_outputs_directly):
            each(graph)

    monkeypatch.setattr(backend, stage, then_clean_up)
    cleaned, *found = trained(model, x)
    assert cleaned == graph
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found[1]["first"].all() and not found[1]["second"].any()


@pytest.mark.parametrize(
    ("name", "function"), [("Fused", lambda x: op.Tanh(x * 2)), ("Sum", lambda x: x.sum([0]))]
)
def test_the_verifier_catches_a_kernel_with_a_wrong_shape(name, function):
    graph, _ = build(lambda x: [function(x)], [Value((2, 3), FLOAT32)])
    backend.lower_for_cpu(graph, True, lambda *_: None)
    verify_graph(graph)
    GraphValue(graph.outputs[0], Value((7,), FLOAT32))
    with pytest.raises(Error, match=f"{name} declares"):
        verify_graph(graph)


def test_a_pass_that_would_miss_the_inside_of_a_lowered_loop_refuses_it():
    def doubled(x):
        return scan(lambda c, _: ([c[0] * 2], []), [x], length=3)[0]

    graph, _ = build(doubled, [Value((2,), FLOAT32)])
    backend.lower_for_cpu(graph, True, lambda *_: None)
    with pytest.raises(Error, match="Scan is not in the operator table"):
        merge_common_subexpressions(graph)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_a_tables_gradient_is_never_stored_whole(optimizer):
    """Its rows straddle the ranges that threads take, and some are looked up twice."""
    model = Model(lambda m, x: m.table(x).sin().sum(), table=nn.Embedding(500, 100, padding_idx=3))
    twins = Twins(model, lambda weights: optimizer(weights, lr=0.01, weight_decay=0.1))
    for length in (300, 7, 300):
        twins.check(x := torch.randint(500, (2, length)))
    assert "GatherGrad" not in twins.step.compilationStages(x)[-1][1]
    with pytest.raises(Error, match="range"):
        twins.step(x + 400)
    twins.check(x)


class PackedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class SplitHeads(PackedHeads):
    def __init__(self, order=(0, 1, 2)):
        super().__init__()
        self.order = order

    def forward(self, x):
        parts = [y.unflatten(-1, (2, 4)).transpose(1, 2) for y in self.qkv(x).split(8, dim=2)]
        mixed = nn.functional.scaled_dot_product_attention(*(parts[i] for i in self.order))
        return mixed.transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("layer", "cuts"), [(PackedHeads, 0), (SplitHeads, 0), (lambda: SplitHeads((1, 0, 2)), 3)]
)
def test_attention_takes_packed_heads_where_they_lie(layer, cuts):
    model, x = regression(layer()), torch.randn(3, 5, 8)
    check_training(copy.deepcopy(model), x, x)
    text = tilegrad.trainingModel(model).compilationStages(x, x)[-1][1]
    assert "Permutation" not in text and text.count("Section") == cuts
    assert ("Concatenation" in text) == bool(cuts)


class GroupedHeads(nn.Module):
    """Six heads of queries. Turned keys no longer lie as their layer gave them."""

    def __init__(self, shared, turns, autocast):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(24, 4 * heads) for heads in (6, shared, shared))
        self.turns, self.autocast = turns, autocast

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.autocast):
            q, k, v = (f(x).unflatten(-1, (-1, 4)).transpose(1, 2) for f in self.layers)
            k = k.flip(-1) if self.turns else k
            y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(2).float()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize("shared", [1, 2, 3])
def test_attention_does_not_repeat_shared_keys_and_values(shared, turns, autocast):
    model, x = regression(GroupedHeads(shared, turns, autocast)), torch.randn(3, 5, 24)
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=1)
    step = tilegrad.trainingModel(model, optimizer=optimizer)
    twin(x, x).backward()
    step(x, x)
    largest = max(p.grad.abs().max() for p in twin.parameters())
    error = 2**-6 * largest if autocast else 1e-6  # two of bfloat16's last places
    for new, old in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(old - new, old.grad, rtol=0, atol=error)
    text = step.compilationStages(x, x)[-1][1]
    assert text.count(f"group={6 // shared}") == 2
    assert ("interleaved=1" in text) == (shared > 1 and not (turns or autocast))
