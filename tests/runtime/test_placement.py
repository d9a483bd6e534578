"""Blocks and strategies: where they put each node, and what they refuse."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tilegrad
from judges import Model, batched, check_training, regression
from runtime.test_ops import origins
from tilegrad import AutoStage, Block, Phase, PipelinedExecution, ShardedExecution, Stage


def layers(*marks):
    body = nn.Sequential(*(nn.Linear(2, 2) for _ in range(len(marks) + 1)))
    for layer, mark in zip(body[1:], marks, strict=True):
        assert tilegrad.BeginBlock(layer, *mark) is layer
    return body


def using(strategy):
    return tilegrad.Options().setExecutionStrategy(strategy)


ABC = [("a", 0), ("b", 1), ("c", 0)]


@pytest.mark.parametrize(
    ("strategy", "marks", "expected"),
    [
        (PipelinedExecution(), [(None, 1), (None, 3)], [("0", 1, 1), ("1", 3, 3)]),
        (PipelinedExecution(AutoStage.AutoIncrement), ABC, [("a", 0, 1), ("b", 1, 2), ("c", 0, 3)]),
        (
            PipelinedExecution(AutoStage.AutoIncrement),
            [("a",), ("a",), ("b",)],
            [("a", 1, 1), ("a", 1, 1), ("b", 2, 2)],
        ),
        (ShardedExecution(), ABC, [("a", 0, 0), ("b", 1, 1), ("c", 0, 0)]),
        (
            ShardedExecution(["a", "b"], Stage("c").ipu(5)),
            [("a",), ("b",), ("c", 2)],
            [("a", 0, 0), ("b", 0, 0), ("c", 5, 1)],
        ),
        (
            tilegrad.SerialPhasedExecution(Phase("a", "b").ipus(0), "c"),
            ABC,
            [("a", 0, 0), ("b", 0, 0), ("c", 0, 1)],
        ),
        (
            tilegrad.ParallelPhasedExecution("a", "b", Phase(Stage("c"))),
            ABC,
            [("a", 0, 0), ("b", 1, 1), ("c", 0, 2)],
        ),
    ],
)
def test_each_node_knows_its_place(monkeypatch, strategy, marks, expected):
    found = origins(monkeypatch, layers(*marks), torch.ones(1, 2), options=using(strategy))
    assert [origin.placement for name, origin in found if name == "Gemm"] == [("", 0, 0), *expected]


def test_blocks_as_contexts_decorators_and_wrapped_functions(monkeypatch):
    last = tilegrad.BeginBlock(torch.tanh, "last", 3)

    def forward(m, x):
        Block.useAutoId()
        with Block(ipu_id=1):
            x = x.sin()
        x = tilegrad.BlockFunction(ipu_id=2)(torch.cos)(x)
        return last(x).exp()

    found = dict(origins(monkeypatch, Model(forward), torch.ones(2)))
    places = [found[name].placement[:2] for name in ("Sin", "Cos", "Tanh", "Exp")]
    assert places == [("0", 1), ("1", 2), ("last", 3), ("last", 3)]


def test_placement_changes_no_value_and_no_key():
    model = regression(layers(("a", 1), ("b", 2)))
    assert list(model.body.state_dict()) == list(layers((), ()).state_dict())
    step = check_training(model, torch.randn(3, 2), torch.randn(3, 2)).step
    assert "BeginBlock(user_id=b, ipu_id=2) Linear" in repr(step) and "BeginBlock" not in repr(
        model
    )
    assert "user_id=a" in repr(tilegrad.inferenceModel(pickle.loads(pickle.dumps(model.body))))
    with pytest.raises(tilegrad.Error, match="module has already been assigned to a block"):
        tilegrad.BeginBlock(model.body[1])
    tilegrad.removeBlocks(twin := copy.deepcopy(model))
    assert "BeginBlock" not in repr(tilegrad.inferenceModel(twin))


def after_a_block(m, x):
    with Block(ipu_id=0):
        x = x + 1
    return x * 2


@pytest.mark.parametrize(
    ("model", "strategy", "kind", "phrase"),
    [
        (Model(after_a_block), PipelinedExecution(), tilegrad.Error, "No active Block"),
        (layers(("a",)), PipelinedExecution(), AssertionError, "no IPU was specified"),
        (layers(("a", "1")), PipelinedExecution(), AssertionError, "a number from 0"),
        (layers(("a",)), PipelinedExecution("b"), AssertionError, "Unknown Block"),
        (layers(*ABC), PipelinedExecution(), tilegrad.Error, "must not decrease"),
        (
            layers(("a", 1)),
            tilegrad.ParallelPhasedExecution("a"),
            AssertionError,
            "even or both odd",
        ),
    ],
)
def test_refusals(model, strategy, kind, phrase):
    with pytest.raises(kind, match=phrase):
        tilegrad.inferenceModel(model, using(strategy))(torch.ones(1, 2))


def test_strategies_are_checked_and_can_be_looked_into():
    with pytest.raises(AssertionError, match="more than one stage"):
        PipelinedExecution("a", ["b", "a"])
    with pytest.raises(AssertionError, match="at least one phase"):
        tilegrad.SerialPhasedExecution()
    strategy = tilegrad.SerialPhasedExecution(Phase(Stage("a"), Stage("b", "c")).ipus(0, 2))
    strategy.useSeparateBackwardPhase().setTensorsLiveness(tilegrad.Liveness.AlwaysLive)
    assert strategy.stage("c") is strategy.phase(0).stage(1) and strategy.stage("c").blocks == [
        "b",
        "c",
    ]


@pytest.mark.parametrize(
    ("counts", "training", "phrase"),
    [
        (
            (1, 4, 1),
            True,
            r"gradientAccumulation \(4\) must be greater than or equal to .* stages \(5\)",
        ),
        (
            (2, 1, 1),
            False,
            r"deviceIterations \(2\) must be greater than or equal to .* stages \(3\)",
        ),
        ((3, 1, 1), False, "must reserve a minimum of 4"),
        ((3, 1, 22), False, r"Too many IPUs requested \(66\)"),
    ],
)
def test_an_ipu_refuses_what_onnxruntime_runs(counts, training, phrase):
    wrap, x = tilegrad.trainingModel if training else tilegrad.inferenceModel, torch.ones(132, 2)
    assert wrap(regression(layers(("a", 1), ("b", 2))), batched(*counts))(x, x).isfinite().all()
    with pytest.raises(tilegrad.Error, match=phrase):
        wrap(
            regression(layers(("a", 1), ("b", 2))), batched(*counts).useOfflineIpuTarget()
        ).compile(x, x)


def test_an_ipu_takes_the_least_depth_sharding_and_a_rounded_count():
    sharded = batched().setExecutionStrategy(ShardedExecution())
    for options in (batched(1, 5), sharded):
        model, x = regression(layers(("a", 1), ("b", 2))), torch.ones(5, 2)
        step = tilegrad.trainingModel(model, options.useOfflineIpuTarget().autoRoundNumIPUs())
        step.compile(x, x)
        assert step.report().stages == 3


def test_a_started_block_has_no_end(monkeypatch):
    def forward(m, x):
        x = x.sin()
        Block.start("rest", 1)
        return x.cos().exp()

    found = dict(origins(monkeypatch, Model(forward), torch.ones(2)))
    assert [found[name].placement.ipu for name in ("Sin", "Cos", "Exp")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: Stage(0), "must be strings"),
        (lambda: Stage("a").ipu(-1), "a number from 0"),
        (lambda: Phase("a", Stage("b")), "not both"),
        (lambda: Phase("a", "b").ipus(0, 1), "1 stages, and got 2 IPUs"),
        (lambda: PipelinedExecution(AutoStage.AutoIncrement, "a"), "not both"),
        (lambda: tilegrad.SerialPhasedExecution("a").setTensorsLiveness(0), "must be a Liveness"),
    ],
)
def test_stages_and_phases_check_their_arguments(make, phrase):
    with pytest.raises(AssertionError, match=phrase):
        make()
