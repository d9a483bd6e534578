"""The planner, the accounting and the costs, against published figures and sums done by hand."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import tilegrad
from tests.device_sim.simulated import Calling, held, inferred, simulator
from tilegrad import Target
from tilegrad_compiler.core.values import OPERATORS, Operator, Step, Value
from tilegrad_sim import _native
from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.classes import RATES, cost_class
from tilegrad_sim.costs.products import Product, is_joint, machine, plan_of
from tilegrad_sim.lowering.flattening import Flattener

MK2, BOW = Target.load("mk2"), Target.load("bow")


def test_every_operator_has_a_class_or_an_expansion():
    assert [name for name, op in OPERATORS.items() if not (cost_class(op) or op.expansion)] == []


def test_an_operator_without_a_cost_is_an_error():
    x = Value((2,), np.dtype("float32"))
    with pytest.raises(tilegrad.Error, match="no cost for Mystery"):
        Flattener().replay([Step(Operator("Mystery"), [x], {}, [x])], [])


@pytest.mark.parametrize("rows", [48, 600, 2048])
def test_one_panel_takes_what_was_measured_on_bow(rows):
    cycles = _native.matrix_unit_cycles(machine(BOW, 2, 2), 1, rows, 0)
    assert cycles == pytest.approx(4 * rows + 332, abs=24)  # tessellate-ipu's sweep


@pytest.mark.parametrize(("elements", "measured"), [(10, 285), (1024, 1815)])
def test_an_add_takes_what_was_measured_on_bow(elements, measured):
    kernel = tiles.elementwise(BOW, elements, 1, RATES["Add"][1])
    assert kernel.cycles.total == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize(("columns", "teraflops"), [(1024, 198), (2048, 211)])
def test_a_whole_product_is_near_the_rate_measured_on_bow(columns, teraflops):
    product = Product(1, 4096, 4096, columns)
    seconds = plan_of(BOW, product, 2, 2, 0.6).cycles / BOW.clock_hz
    assert 2 * product.macs / seconds / 1e12 == pytest.approx(teraflops, rel=0.15)


def test_a_product_on_one_tile_by_hand():
    plan = plan_of(MK2.replace(tiles=1), Product(1, 96, 32, 16), 2, 2, 0.6)
    assert plan.multiply == 168 + 2 * (164 + 96 * 4)  # two panels
    assert plan.exchange == (96 * 32 + 32 * 16) * 2 / 4 + 2 * 6  # from two senders
    assert plan.scratch == (96 * 32 + 32 * 16 + 96 * 16) * 2


@pytest.mark.parametrize("seed", range(12))
def test_plans_respect_the_tiles_the_peak_rate_and_the_memory_limit(seed):
    groups, batch, inputs, outputs = 2 ** np.random.default_rng(seed).uniform(0, [3, 6, 10, 10])
    geometry = [(28, 28), (3, 3)] if seed % 2 else [(32, 1), (1, 1)]
    product = Product(int(groups), int(batch), int(inputs), int(outputs), *geometry)
    ample, tight = (plan_of(MK2, product, 2, 4, share) for share in (0.6, 0.05))
    assert max(ample.tiles, tight.tiles) <= MK2.tiles
    assert ample.multiply * ample.tiles * MK2.half_macs_float_partials >= product.macs
    assert tight.scratch <= 0.05 * MK2.tile_bytes and tight.cycles >= ample.cycles


def test_a_tight_limit_splits_serially_and_an_impossible_one_is_exceeded():
    product = Product(1, 4096, 4096, 4096)
    ample, tight, impossible = (plan_of(MK2, product, 2, 4, share) for share in (1, 0.1, 0))
    steps = [plan.serial_inputs * plan.serial_outputs for plan in (ample, tight)]
    assert steps[0] < steps[1] and ample.cycles < tight.cycles
    assert 0 < impossible.scratch < tight.scratch


def test_a_thin_layer_keeps_its_weights_in_place_and_a_wide_one_does_not():
    thin, wide = (is_joint(MK2, Product(1, n, 1024, 1024), True, 2, 4, 0.6) for n in (4, 2048))
    assert thin and not wide
    plan = plan_of(MK2, Product(1, 4, 1024, 1024, resident=_native.Resident.weights), 2, 4, 0.6)
    assert (plan.output_split if plan.swapped else plan.row_split) == 1


def test_channels_that_do_not_fill_their_grains_cost_more_than_those_that_do():
    ragged, whole = (plan_of(MK2, Product(1, 256, n, n), 2, 4, 0.6).cycles for n in (1000, 1008))
    assert ragged > 1.1 * whole


def test_the_sums_of_the_matrix_unit_lie_above_the_low_region():
    product, cramped = Product(1, 8192, 16, 8192), MK2.replace(low_region_bytes=600_000)
    free, bound = (plan_of(chip, product, 2, 4, 0.6) for chip in (MK2, cramped))
    assert 4 * 8192**2 / bound.tiles / bound.serial_outputs <= MK2.tile_bytes - 600_000
    assert free.serial_outputs == 1


def test_an_embeddings_gradient_is_accumulated_without_a_dense_copy():
    with torch.device("meta"):
        model = Calling(
            lambda x, w: torch.nn.functional.embedding(x, w).sum(), w=torch.zeros(10**5, 256)
        )
        x = torch.zeros(64, dtype=torch.int64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    report = tilegrad.estimate(model, x, options=simulator(accumulation=2), optimizer=optimizer)
    assert 2 * held(report, "weights") < report.peak_tile_bytes < 2.3 * held(report, "weights")


def test_a_pool_with_few_large_windows_is_spread_over_the_tiles():
    report = inferred(lambda x: torch.nn.functional.avg_pool2d(x, 56), (8, 512, 56, 56))
    assert held(report, "scratch") < 2 * held(report, "inputs")


def test_types_and_partials_set_the_pace():
    halves = simulator()
    halves.Precision.setPartialsType(torch.float16)
    cases = (torch.float32, None), (torch.float16, None), (torch.float16, halves)
    reports = [inferred(torch.matmul, *[(2048, 2048)] * 2, dtype=t, options=o) for t, o in cases]
    single, mixed, half = (report.cycles_by_kind["compute"] for report in reports)
    assert single > 1.5 * mixed > 2.25 * half


@pytest.mark.parametrize("seed", range(5))
def test_accounting_agrees_with_a_table_of_every_tile_and_step(seed):
    rng, count, steps = np.random.default_rng(seed), 13, 9
    table, rows = np.zeros((steps, count), int), []
    for _ in range(30):
        (start, stop), (first, width) = (
            sorted(rng.integers(0, steps + 1, 2)),
            rng.integers(0, count, 2),
        )
        rows.append((start, stop, first, width + 1, size := rng.integers(100)))
        table[start:stop, (first + np.arange(width + 1)) % count] += size
    expected = table.max(0), table.argmax(0), table.max(1), table.sum(1)
    for found, wanted in zip(_native.account(np.array(rows), count, steps), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    with pytest.raises(ValueError, match="outside"):
        _native.account(np.array([(0, steps + 1, 0, 1, 1)]), count, steps)


def test_an_elementwise_step_by_hand():
    elements = 1472 * 1000
    report = inferred(torch.exp, (elements,))
    assert report.cycles_by_kind["compute"] == 270 + 3 * 1000
    assert report.cycles_by_kind["host"] == pytest.approx(
        2 * (8.81e-6 + 4 * elements / 5.5e9) * 1.33e9, abs=1
    )
    assert (
        report.memory[0].bytes_by_role.get("inputs", 0)
        + report.memory[0].bytes_by_role.get("activations", 0)
        == 4000
    )


def test_operands_in_different_layouts_cost_exchange():
    alike, turned = (inferred(f, *[(1024, 1024)] * 2) for f in (torch.add, lambda a, b: a + b.T))
    assert alike.cycles_by_kind["exchange"] == 0 < turned.cycles_by_kind["exchange"]


def test_a_loop_costs_its_turns():
    lstm = torch.nn.LSTM(64, 64)
    short, long = (tilegrad.estimate(lstm, torch.zeros(steps, 8, 64)) for steps in (10, 100))
    assert long.cycles_by_kind["sync"] == pytest.approx(10 * short.cycles_by_kind["sync"], rel=0.2)


def test_a_half_model_is_stored_as_half_throughout():
    layers = torch.nn.Sequential(
        torch.nn.Linear(512, 512), torch.nn.LayerNorm(512), torch.nn.GELU()
    )
    model = Calling(lambda x, **_: tilegrad.identity_loss(layers(x), "sum"))
    model.layers = layers.half()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    report = tilegrad.estimate(model, torch.zeros(4096, 512).half(), optimizer=optimizer)
    types = {x.type for x in report.memory[0].largest if "4096,512" in x.type}
    assert types == {"float16[4096,512]"}


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_recurrent_layers_scratch_does_not_grow_with_the_sequence(kind):
    def report(steps):
        model = Calling(lambda x, **_: model.layer(x)[0].sum())
        model.layer = kind(512, 512, bidirectional=True, device="meta")
        x, optimizer = torch.zeros(steps, 16, 512), torch.optim.SGD(model.parameters())
        options = simulator().enableSyntheticData(True)
        return tilegrad.estimate(model, x, options=options, optimizer=optimizer)

    short, long = report(2), report(20)
    assert held(long, "scratch") < 2 * held(short, "scratch")
    assert 1 < long.cycles_by_phase["backward"] / long.cycles_by_phase["forward"] < 2.5


def test_pieces_of_a_sum_are_added_up_and_more_slowly_in_float32():
    def compute(keep_precision):
        def product(a, b):
            mode = tilegrad.MatMulSerializationMode.ReducingDim
            return tilegrad.serializedMatMul(a, b, mode, 4, keep_precision)

        report = inferred(product, (1472, 1024), (1024, 1024), dtype=torch.float16)
        return report.cycles_by_kind["compute"]

    assert compute(True) - compute(False) == pytest.approx(3 * 1024 * (1.5 - 0.75), rel=0.1)


def convolve(x, w, hints=None):
    with hints or nullcontext():
        return torch.conv2d(x, w)


@pytest.mark.parametrize(
    ("key", "value", "faster"),
    [
        ("partialsTypeMatMuls", "half", [True, False]),
        ("convolutionOptions", {"partialsType": "half"}, [False, True]),
        ("outlineThreshold", 10.0, [False, False]),
    ],
)
def test_poparts_keys_choose_the_partials_of_one_kind_of_product(key, value, faster):
    (options := simulator())._Popart.set(key, value)
    cases = (torch.matmul, *[(1024, 1024)] * 2), (convolve, (8, 64, 64, 64), (64, 64, 3, 3))
    plain, keyed = (
        [inferred(*case, options=given, dtype=torch.float16).cycles for case in cases]
        for given in (None, options)
    )
    assert [a > b for a, b in zip(plain, keyed, strict=True)] == faster


def test_a_multi_conv_sets_the_scratch_and_the_partials():
    plain, lean, fast = (
        inferred(
            partial(convolve, hints=hints), (8, 256, 64, 64), (256, 256, 3, 3), dtype=torch.half
        )
        for hints in (
            None,
            tilegrad.MultiConv().availableMemoryProportions(0.05),
            tilegrad.MultiConv().partialsTypes(torch.float16),
        )
    )
    assert held(lean, "scratch") < held(plain, "scratch") / 2
    assert fast.cycles < plain.cycles < lean.cycles


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 3, 3), (3, 0, 3), (3, 3, 0)])
def test_an_empty_product_has_an_estimate(rows, depth, columns):
    shapes = (rows, depth), (columns, depth), (columns,)
    empty = inferred(torch.nn.functional.linear, *shapes)
    assert empty.fits and empty.cycles < inferred(torch.mm, (300, 300), (300, 300)).cycles


def test_the_zeros_of_an_empty_sum_are_spread_over_the_tiles():
    report = inferred(torch.matmul, (4096, 0), (0, 4096))
    assert held(report, "activations") == pytest.approx(4 * 4096**2 / 1472, rel=0.01)
