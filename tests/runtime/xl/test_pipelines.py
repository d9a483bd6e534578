"""Blocks that run many times: pipelines and `repeat_graph`."""

import numpy as np
import pytest

import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, evaluate, fed, spec
from tilegrad.xl import addons, devices, ops
from tilegrad.xl.lowering import Lowering

WIDTH, TILES = 1024, 1472


def two_stages(steps, is_stashed=False):
    """Equal products on two IPUs. The first IPU may need its result again two stages later."""
    with (ir := xl.Ir()).main_graph:
        ir.num_host_transfers = steps
        x, u, w = (xl.variable(np.zeros((WIDTH, WIDTH), np.float32)) for _ in range(3))
        with addons.pipelined_execution(steps) as pipeline:
            with pipeline.stage(0), xl.ipu(0):
                y = x @ u
            with pipeline.stage(1), xl.ipu(1):
                w += y.copy_to_ipu(1) @ w
            with pipeline.stage(2), xl.ipu(0):
                x += y if is_stashed else 1
    return ir


def test_each_further_step_costs_the_slowest_ipu_and_not_all_of_them():
    one, ten, eleven = (devices.estimate(two_stages(n)) for n in (1, 10, 11))
    busy = [sum(sum(x.cycles.values()) for x in ten.operations if x.ipu == i) for i in (0, 1)]
    assert min(busy) > max(busy) / 5
    assert one.cycles == pytest.approx(sum(busy), rel=0.001)
    assert eleven.cycles - ten.cycles == pytest.approx(max(busy), rel=0.001)


@pytest.mark.parametrize(("steps", "entries"), [(2, 2), (50, 3)])
def test_a_stash_has_an_entry_for_each_stage_on_the_way(steps, entries):
    memory = devices.estimate(two_stages(steps, is_stashed=True)).memory[0]
    expected = entries * 4 * WIDTH**2 / TILES
    assert memory.bytes_by_role["pipeline stashes"] == pytest.approx(expected, rel=0.01)
    assert "pipeline stashes" not in devices.estimate(two_stages(steps)).memory[0].bytes_by_role


def test_a_repeated_pipeline_is_charged_each_time():
    once = devices.estimate(ir := two_stages(10)).cycles
    addons.repeat_graph(ir.main_graph, 3)
    assert devices.estimate(ir).cycles == pytest.approx(3 * once, rel=0.05)


def test_the_graph_does_not_grow_with_the_steps():
    few, many = (len(Lowering(two_stages(n)).lower().builder.graph) for n in (3, 300))
    assert few == many


@pytest.mark.parametrize("device", ["cpu", "ipu_model"])
def test_a_repeated_main_graph_runs_its_pipeline_each_time(ir, device):
    ir.num_host_transfers, data = 6, np.arange(6, dtype=np.float32)
    source, total = xl.h2d_stream((), xl.float32), xl.variable(0.0)
    with addons.pipelined_execution(3):
        total += (latest := ops.host_load(source))
        sink = addons.host_store(total)
    ops.var_updates.accumulator_scale_(total, latest)
    addons.repeat_graph(ir.main_graph, 2)
    with xl.Session(ir, device) as session:
        assert session.run({source: data})[sink].tolist() == [0, 1, 3, 9, 13, 18]
    assert session.get_tensor_data(total) == 90


def test_a_gradient_passes_through_a_block(ir):
    forward = addons.GraphWithNamedArgs(ir.create_graph(lambda x: x * x, spec()))
    addons.repeat_graph(forward.graph, 2)
    backward, call = addons.autodiff(forward), forward.call_with_info(fed(np.float32(3)))
    found = backward.call(1.0, args=backward.grad_graph_info.inputs_dict(call))
    assert_all_close(evaluate(*found), [6])
