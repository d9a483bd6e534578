"""PopTorch's functions for use inside `forward`."""

from collections import namedtuple
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, Twins, batched, check_training
from tilegrad import MatMulSerializationMode as Split
from tilegrad_compiler.graph.nodes import origin_of


def origins(monkeypatch, model, *inputs, options=None):
    """The operator and origin of each node of the assembled step."""
    found = []

    def observe(stage, graph):
        found.extend((node.op_type, origin_of(node)) for node in graph if stage == "update")

    monkeypatch.setattr(tilegrad.backends.interface, "unobserved", observe)
    tilegrad.inferenceModel(model, options)(*inputs)
    return found


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, g: g * 3)


def test_a_loop_trains_with_captured_weights_buffers_and_custom_gradients():
    def forward(m, x):
        def body(h, total):
            total += Rounded.apply(h * 4).sum()
            return m.norm(m.layer(h)).tanh() + x, total

        h, total = tilegrad.for_loop(3, body, [x, start := torch.zeros(())])
        return start, h.square().mean() + total / 100

    check_training(Model(forward, layer=nn.Linear(3, 3), norm=nn.BatchNorm1d(3)), torch.randn(5, 3))


def test_a_loop_body_is_traced_once_and_draws_anew_in_each_turn():
    calls = []

    def body(old, new):
        calls.append(1)
        return new, torch.rand_like(new)

    old, new = tilegrad.inferenceModel(Model(lambda m, x: tilegrad.for_loop(50, body, [x, x])))(
        torch.ones(9)
    )
    assert len(calls) == 1 and not old.equal(new)


def test_a_check_inside_a_loop_still_runs():
    def body(x):
        assert (x < 8).all()
        return x * 2

    step = tilegrad.inferenceModel(Model(lambda m, x: tilegrad.for_loop(3, body, [x])[0]))
    assert step(torch.ones(1)) == 8
    with pytest.raises(tilegrad.Error, match="own check failed"):
        step(torch.ones(1) * 2)


def test_only_the_chosen_branch_runs_and_trains():
    def forward(m, x, choice, place):
        def lookup(x):
            m.count += 1
            return m.w[place] * x.sqrt()

        return tilegrad.cond(choice, lookup, [x], lambda: m.w.square() * x, [])[0].sum()

    twins = Twins(Model(forward, {"count": torch.tensor(0)}, w=torch.randn(3)))
    for sign, place in [(1, 0), (-1, 99), (1, 2)]:
        twins.check(sign * torch.rand(3), torch.tensor([sign > 0]), torch.tensor([place]))


def test_control_flow_nests_inside_the_batching_loops():
    def forward(m, x):
        def collatz(n):
            return tilegrad.cond(n % 2 == 0, lambda: n // 2, [], lambda: n * 3 + 1, [])

        return tilegrad.for_loop(3, collatz, [x])[0]

    step = tilegrad.inferenceModel(Model(forward), batched(2, 1, 2))
    assert step(torch.tensor([3, 4, 7, 8])).tolist() == [16, 4, 34, 1]


@pytest.mark.parametrize(
    ("forward", "kind", "phrase"),
    [
        (lambda x: tilegrad.for_loop(2, abs, x), ValueError, "Object is not list"),
        (lambda x: tilegrad.for_loop(2, abs, [x, 1]), ValueError, "at index 1 is not torch.tensor"),
        (lambda x: tilegrad.for_loop(2.5, abs, [x]), AssertionError, "Unexpected type"),
        (lambda x: tilegrad.set_available_memory(x, torch.inf), ValueError, "a share"),
        (lambda x: tilegrad.dynamic_slice(x, 0, x[0] * 3, 2, 1), tilegrad.Error, "out of range"),
        (lambda x: tilegrad.for_loop(2, torch.sum, [x]), tilegrad.Error, "must keep the shapes"),
        (
            lambda x: tilegrad.cond(x[0], abs, [x], torch.sum, [x]),
            tilegrad.Error,
            "must correspond",
        ),
        (lambda x: tilegrad.dynamic_slice(x, 0, x[0], 0, 1), tilegrad.Error, "must be different"),
        (
            lambda x: tilegrad.dynamic_update(x, x[0], 0, x[0], 1),
            tilegrad.Error,
            "same dimensionality",
        ),
        (lambda x: tilegrad.dynamic_update(x, x.int(), 0, x[0], 4), tilegrad.Error, "same dtype"),
        (lambda x: tilegrad.recomputationCheckpoint(x, 1), ValueError, "must be tensors"),
        (
            lambda x: tilegrad.serializedMatMul(x, x, Split.ReducingDim, 3),
            tilegrad.Error,
            "must divide",
        ),
        (lambda x: tilegrad.custom_op([x], "A", "b", 1, [x]), tilegrad.Error, "No operator b::A"),
        (lambda x: tilegrad.custom_op([x], "A", "b", 1, [x], {"é": 1}), ValueError, "ASCII"),
        (
            lambda x: tilegrad.custom_op([x], "A", "b", 1, [x], {"a": [1, "2"]}),
            ValueError,
            "a list of",
        ),
        (
            lambda x: tilegrad.ctc_beam_search_decoder(x, x),
            tilegrad.Error,
            "ctc_beam_search_decoder is not",
        ),
        (lambda x: tilegrad.fps(x, [0, 4]), tilegrad.Error, "fps is not supported"),
        (lambda x: tilegrad.nearest(x, x), tilegrad.Error, "nearest is not supported"),
    ],
)
def test_refusals(forward, kind, phrase):
    with pytest.raises(kind, match=phrase):
        tilegrad.inferenceModel(Model(lambda m, x: forward(x)))(torch.ones(4))


def test_dynamic_slices():
    def forward(m, start):
        part = tilegrad.dynamic_slice(m.w, 1, start, 3, 2)
        return part, tilegrad.dynamic_update(m.w, part * 2, 1, start + 1, 2).square().sum()

    twins = Twins(Model(forward, w=torch.randn(2, 7)))
    for start in (0, 4):
        before = twins.model.w.detach().clone()
        assert twins.check(torch.tensor([start]))[0].equal(before[:, start : start + 3 : 2])


def test_a_custom_op_is_a_registered_function():
    tilegrad.register_operator("com.acme::Leaky", lambda x, alpha: torch.where(x > 0, x, x * alpha))

    def forward(m, x):
        (y,) = tilegrad.custom_op([m.w * x], "Leaky", "com.acme", 1, [x], {"alpha": 0.5})
        return y, y.sum()

    y, _ = check_training(Model(forward, w=torch.ones(2)), torch.ones(2), steps=0).check(
        torch.tensor([2.0, -2])
    )
    assert y.tolist() == [2, -1]
    with pytest.raises(tilegrad.Error, match="its example outputs"):
        tilegrad.custom_op([y], "Leaky", "com.acme", 1, [y[0]], {"alpha": 0.5})


def test_hints_reach_the_graph_and_change_no_value(monkeypatch):
    def forward(m, x):
        x = tilegrad.set_overlap_for_input(x, tilegrad.OverlapMode.OverlapDeviceIterationLoop)
        with (
            tilegrad.MultiConv().availableMemoryProportions([0.1, 0.2]).partialsTypes(torch.float16)
        ):
            y = m.first(x) + m.second(x)
        with tilegrad.NameScope("a"), tilegrad.NameScope("b"), tilegrad.Attribute(k={"x": "y"}):
            y = tilegrad.serializedMatMul(y, y.mT, Split.InputChannels, 2)
        y = tilegrad.set_available_memory(m.last(tilegrad.nop(y)).relu(), 0.3)
        return tilegrad.set_overlap_for_output(y, tilegrad.OverlapMode.NoOverlap)

    model = Model(
        forward, first=nn.Conv1d(2, 4, 1), second=nn.Conv1d(2, 4, 1), last=nn.Linear(4, 1)
    )
    x, step = torch.randn(1, 2, 3), tilegrad.inferenceModel(model)
    assert_close(step(x), model(x).detach())
    assert {"a/b/MatMul:0", "first/Conv:0"} <= set(step.getTensorNames())
    hints = [(name, dict(origin.hints)) for name, origin in origins(monkeypatch, model, x)]
    shares = [
        (name, given["available_memory"]) for name, given in hints if name in ("Conv", "Gemm")
    ]
    assert shares == [("Conv", 0.1), ("Conv", 0.2), ("Gemm", 0.3)]
    assert dict(hints)["MatMul"]["serialization"] == ("input_channels", 2, False)


def test_a_multi_conv_is_neither_empty_nor_nested():
    def empty(m, x):
        with tilegrad.MultiConv():
            return x + 1

    def nested(m, x):
        with tilegrad.MultiConv():
            return empty(m, x)

    for forward, phrase in [(empty, "must hold a convolution"), (nested, "Nested")]:
        with pytest.raises(tilegrad.Error, match=phrase):
            tilegrad.inferenceModel(Model(forward))(torch.ones(1))


OVERLAP = tilegrad.OverlapMode.OverlapDeviceIterationLoop
early = partial(tilegrad.set_overlap_for_input, mode=OVERLAP)
late = partial(tilegrad.set_overlap_for_output, mode=OVERLAP)


def with_io_tiles(mode=tilegrad.OutputMode.All):
    (options := batched(2).useIpuModel(True).outputMode(mode)).TensorLocations.numIOTiles(32)
    return options


def test_overlapped_inputs_and_results_may_be_nested_written_to_and_the_loss():
    def forward(m, pair):
        x, count = early(pair)
        count += 1
        return late({"y": (y := m.w * x + x), "loss": nn.functional.mse_loss(y, x)})

    model, count = Model(forward, w=torch.ones(1)), torch.zeros(2)
    step = tilegrad.trainingModel(model, with_io_tiles(), torch.optim.SGD([model.w], 0.25))
    assert step((torch.ones(2), count))["y"].tolist() == [2, 1.5] and count.tolist() == [1, 1]


def test_marks_need_no_block_and_keep_their_container():
    def forward(m, x, y):
        x = tilegrad.BlockFunction("a", 0)(torch.neg)(x)
        return tilegrad.recomputationCheckpoint(pair(x, early(y)))

    pair = namedtuple("pair", "x y")
    result = tilegrad.inferenceModel(Model(forward))(torch.tensor(1), torch.tensor(2))
    assert (result.x, result.y) == (-1, 2)


def in_two_blocks(x):
    with tilegrad.Block("a", 0):
        x = early(x) + 1
    with tilegrad.Block("b", 1):
        return x * 2


@pytest.mark.parametrize(
    ("forward", "options", "phrase"),
    [
        (lambda x: early(x) + 1, batched(2).useIpuModel(True), "Overlapped IO needs"),
        (lambda x: late(x + 1), with_io_tiles(tilegrad.OutputMode.Final), "Overlapped IO needs"),
        (in_two_blocks, with_io_tiles(), "Overlapped IO needs"),
        (lambda x: early(x) + x, with_io_tiles(), "only op applied to an input"),
        (lambda x: x.sin() + early(x), with_io_tiles(), "only op applied to an input"),
        (lambda x: (early(x) + 1, x), with_io_tiles(), "only op applied to an input"),
        (lambda x: early(x + 1), with_io_tiles(), "only the model's inputs"),
        (lambda x: late(x + 1) * 2, with_io_tiles(), "returned once, not 0 times"),
        (lambda x: [late(x + 1)] * 2, with_io_tiles(), "returned once, not 2 times"),
        (
            lambda x: tilegrad.dynamic_slice(x, 0, x[0], 3, 1),
            batched(2).useIpuModel(True),
            "must be a factor of the slicing dimension",
        ),
        (
            lambda x: tilegrad.dynamic_slice(x, 0, x[0], 3, 1),
            batched(2).useOfflineIpuTarget(),
            "must be a factor of the slicing dimension",
        ),
    ],
)
def test_an_ipu_refuses_what_onnxruntime_runs(forward, options, phrase):
    model, x = Model(lambda m, x: forward(x)), torch.ones(4)
    assert_close(tilegrad.inferenceModel(model)(x), forward(x))
    with pytest.raises(tilegrad.Error, match=phrase):
        tilegrad.inferenceModel(model, options).compile(x.repeat(2))


def test_control_flow_gives_lists_and_passes_by_value_in_eager_code_too():
    def forward(m, x):
        looped = tilegrad.for_loop(3, lambda y: y.mul_(2), [x])
        return looped, tilegrad.cond(x < 0, torch.abs, [x], lambda y: y.add_(1), [x]), x * 1

    for run in (Model(forward), tilegrad.inferenceModel(Model(forward))):
        assert run(torch.tensor(1)) == ([8], [2], 1)


@pytest.mark.parametrize(
    ("mode", "fitting", "other"),
    [(Split.InputChannels, 2, 3), (Split.ReducingDim, 3, 5), (Split.OutputChannels, 5, 2)],
)
def test_a_serialized_product_splits_the_dimension_that_its_mode_names(mode, fitting, other):
    def forward(m, x):
        return tilegrad.serializedMatMul(x, m.w, mode, fitting, keep_precision=True).sum()

    model, x = Model(forward, w=torch.randn(3, 5)), torch.randn(2, 3)
    assert_close(model(x), (x @ model.w).sum())
    check_training(model, x, steps=1)
    with pytest.raises(tilegrad.Error, match=f"must divide the size {fitting}"):
        tilegrad.serializedMatMul(x, model.w, mode, other)
    assert tilegrad.serializedMatMul(x, model.w, Split.Disabled, 7).equal(x @ model.w)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "(0.125, 1.125, 2.125, 3.125)"),
        ({"digits": 1, "float_format": "scientific"}, "(1.2e-01, 1.1e+00, 2.1e+00, 3.1e+00)"),
        ({"summarise_threshold": 3, "edge_items": 1, "digits": 2}, "(0.12, ..., 3.1)"),
        ({"max_line_width": 16, "float_format": "none"}, "(0.125, 1.125,\n 2.125, 3.125)"),
        ({"separator": ";", "open_bracket": "<", "close_bracket": ">", "digits": 1}, "<0.1;1;2;3>"),
    ],
)
def test_printing_formats(settings, text, capsys):
    def forward(m):
        return tilegrad.ipu_print_tensor(m.w, print_gradient=False, **settings).sum()

    tilegrad.trainingModel(Model(forward, w=torch.arange(4) + 0.125))()
    assert capsys.readouterr().err == f"{text}\n"


def test_a_multi_conv_takes_every_hint_and_counts_its_convolutions():
    def forward(m, x, dithering):
        hints = tilegrad.MultiConv().planType(tilegrad.MultiConvPlanType.Serial).cycleBackOff(0.3)
        with hints.perConvReservedTiles(100).enableConvDithering(dithering):
            return m.conv(x), m.conv(-x)

    model, x = Model(forward, conv=nn.Conv1d(1, 1, 1)), torch.randn(1, 1, 2)
    assert_close(tilegrad.inferenceModel(model)(x, (True, False)), model(x, True))
    with pytest.raises(tilegrad.Error, match="3 values for 2 convolutions"):
        tilegrad.inferenceModel(model)(x, (True,) * 3)
    with pytest.raises(AssertionError, match="Unexpected type"):
        tilegrad.MultiConv().planType(1)
