"""The addons' optimizer, seeds and tensor-parallel operations."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import torch

import tilegrad.xl as xl
from runtime.xl.programs import Dense, assert_all_close, evaluate, fed, normal, spec
from tilegrad.xl import addons, devices, ops
from tilegrad.xl.addons.ops import replicated_all_reduce_TP as parallel


@pytest.mark.parametrize("shards", [1, 2])
def test_the_adam_step_is_pytorchs_adamw_after_clipping(shards):
    start, gradients = normal(2, 3), normal(4, 2, 3) * np.float32([[[0.1]], [[3]], [[1]], [[0.2]]])
    with (ir := xl.Ir(replication=2)).main_graph:
        weight = xl.replica_sharded_variable(start, shard_over=shards)
        gradient = ops.host_load(source := xl.h2d_stream((2, 3), xl.float32))
        norm = ops.sqrt(addons.ops.grad_reduce_square_add(gradient * 8, 8))
        if shards > 1:
            gradient = ops.collectives.replica_sharded_slice(gradient)
        factories, step = addons.optimizers.adam.AdamOptimizerStep().create_graph(
            weight, gradient, lr=spec(), global_norm=norm, global_norm_max=1.5
        )
        step.bind(factories.init()).call(weight, gradient, 0.1, norm)
    theirs = torch.tensor(start, requires_grad=True)
    optimizer = torch.optim.AdamW([theirs], 0.1, eps=1e-5)
    with xl.Session(ir) as session:
        for g in gradients:
            session.run({source: [g, g]})
            theirs.grad = torch.tensor(g)
            torch.nn.utils.clip_grad_norm_([theirs], 1.5)
            optimizer.step()
    assert_all_close([session.get_tensor_data(weight)], [theirs])
    assert factories.first_order.shape == weight.shape


def test_a_seed_differs_between_runs_and_groups_only():
    with (ir := xl.Ir(replication=4)).main_graph:
        sink = addons.host_store(addons.seed_variable(7, ir.replica_grouping(group_size=2))[1])
    with xl.Session(ir) as session:
        seeds = [tuple(x) for _ in range(2) for x in session.run()[sink]]
    assert seeds[::2] == seeds[1::2] and len(set(seeds)) == 4


def test_a_tensor_parallel_perceptron_has_the_gradients_of_the_whole():
    def halves(x, u, w):
        hidden = ops.tanh(parallel.replicated_all_reduce_identical_inputs(x) @ u)
        return parallel.replicated_all_reduce_identical_grad_inputs(hidden @ w)

    data = normal(5, 3), normal(2, 3, 4), normal(2, 4, 3)
    x, u, w = [torch.tensor(array, requires_grad=True) for array in data]
    (y := ((x @ u).tanh() @ w).sum(0)).sum().backward()
    with (ir := xl.Ir(replication=2)).main_graph:
        alone = ir.replica_grouping(group_size=1)
        inputs = [fed(data[0]), *(xl.variable(a, replica_grouping=alone) for a in data[1:])]
        forward = addons.GraphWithNamedArgs(ir.create_graph(halves, *inputs))
        backward, call = addons.autodiff(forward), forward.call_with_info(*inputs)
        saved = backward.grad_graph_info.inputs_dict(call)
        found = evaluate(call.outputs[0], *backward.call(np.ones((5, 3), np.float32), args=saved))
    assert_all_close(found, [y.expand(2, 5, 3), x.grad.expand(2, 5, 3), u.grad, w.grad])


def test_the_addons_modules_import_by_their_own_paths(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import popxl_addons as addons\n"
        "from popxl_addons.optimizers.adam import AdamOptimizerStep\n"
        "from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add\n"
        "from popxl_addons.transforms.batch_serialisation import RemoteHandle\n"
        "from popxl_addons.transforms.repeat_graph import repeat_graph\n"
        "from popxl_addons.transforms.autodiff import autodiff\n"
        "assert addons.transforms.autodiff is autodiff and addons.repeat_graph is repeat_graph\n"
        "assert addons.ops.grad_reduce_square_add is grad_reduce_square_add\n"
    )
    command = "import sys, tilegrad_tools.main as m; m.main(['run', sys.argv[1]])"
    subprocess.run([sys.executable, "-c", command, script], check=True)


def test_buffers_are_sharded_as_the_dict_says():
    with xl.Ir(replication=4).main_graph:
        factories, _ = Dense(8).create_graph(spec(1, 2))
        buffers = addons.named_variable_buffers(factories, 3, shard_over_dict={"w": 2, "b": 1})
    assert (buffers.w.tensor_shape, buffers.w.meta_shape, buffers.w.entries) == ((8,), (2, 8), 3)
    assert buffers.b.tensor_shape == (8,) and not buffers.b.meta_shape


def test_an_ipus_memory_proportion_limits_its_scratch(ir):
    x = ops.init((4096, 4096), xl.float32) + ops.host_load(xl.h2d_stream((), xl.float32))
    addons.host_store(x @ x)
    addons.patterns.apply_pre_alias_patterns(ir, "default")
    ample = devices.estimate(ir)
    addons.set_available_memory_proportion_by_ipu(ir, [0.1])
    tight = devices.estimate(ir)
    assert tight.peak_tile_bytes < ample.peak_tile_bytes and tight.cycles > ample.cycles


def test_the_small_helpers(caplog):
    with caplog.at_level(logging.INFO, "tilegrad"), addons.timer("Loading"):
        data = xl.utils.to_numpy(torch.ones(2, dtype=torch.float64))
    assert (
        isinstance(data, np.ndarray) and data.dtype == np.float32 and "Loading took" in caplog.text
    )
    assert xl.utils.to_numpy(np.ones(2), downcast=False).dtype == np.float64
