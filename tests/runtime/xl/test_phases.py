"""Remote buffers, shards, batch serialisation, recomputation and pipelines."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilegrad
import tilegrad.xl as xl
from models import xl_phased
from runtime.xl.programs import Dense, assert_all_close, evaluate, fed, normal, spec
from tilegrad.xl import addons, devices, ops
from tilegrad.xl.addons import NamedReplicaGrouping, NamedTensors, rts
from tilegrad.xl.ops import collectives


@pytest.fixture
def four():
    """A program of four replicas whose main graph is current."""
    with (program := xl.Ir(replication=4)).main_graph:
        yield program


def on_each(array):
    """Each replica has its own row."""
    return xl.variable(array, replica_grouping=xl.gir().replica_grouping(group_size=1))


@pytest.mark.parametrize(
    ("train", "device"),
    [(xl_phased.plain, "cpu"), (xl_phased.phased, "cpu"), (xl_phased.phased, "ipu_model")],
)
def test_the_phased_model_trains_as_pytorch_does(train, device):
    ir, streams, layers = xl_phased.build(train, width=6, depth=3)
    x = normal(xl_phased.STEPS, xl_phased.REPLICAS, xl_phased.BATCH, 6)
    with xl.Session(ir, device) as session:
        ours = [t for weights in layers for t in weights.unpack()[1]]
        theirs = [torch.tensor(session.get_tensor_data(t), requires_grad=True) for t in ours]
        optimizer = torch.optim.Adam(theirs, xl_phased.RATE)
        for _ in range(4):
            y = torch.tensor(x)
            for b2, w2, b1, w1 in zip(*[iter(theirs)] * 4, strict=True):
                y = y + (y @ w1 + b1).tanh() @ w2 + b2
            losses = F.cross_entropy(y.movedim(-1, 1), torch.tensor(x.argmin(-1)), reduction="none")
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            found = session.run({streams.x: x, streams.labels: x.argmin(-1)})[streams.loss]
            assert_all_close([found], [losses.mean(-1)])
    assert_all_close(map(session.get_tensor_data, ours), theirs)


def test_phases_trade_cycles_for_memory_and_let_a_larger_model_fit(monkeypatch):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    plain, phased = (xl_phased.build(x, 64, 8)[0] for x in (xl_phased.plain, xl_phased.phased))
    with pytest.raises(tilegrad.OutOfMemoryError) as refusal:
        xl.Session(plain, "ipu_model")
    whole, report = refusal.value.report, xl.Session(phased, "ipu_model").report()
    assert report.peak_tile_bytes < whole.peak_tile_bytes / 3
    assert report.cycles_by_kind["host"] > 10 * whole.cycles_by_kind["host"]
    weights = 8 * (2 * 64 * 128 + 128 + 64) * 4
    assert report.fullest.streaming_bytes > 3 * weights / 2  # with two moments, in two shards
    monkeypatch.setenv("POPTORCH_IPU_MODEL_VERSION", "ipu21")  # which has no streaming memory
    assert not devices.estimate(phased).fits


def test_a_sharded_variable_takes_less_memory_and_its_gathering_takes_time():
    def estimate(shards):
        with (ir := xl.Ir(replication=4)).main_graph:
            t = xl.replica_sharded_variable(np.zeros(2**22, np.float32), shard_over=shards)
            t += 1
            small = xl.replica_sharded_variable(np.zeros(2**12, np.float32), shard_over=shards)
            addons.host_store(collectives.replicated_all_gather(small) if shards > 1 else small + 0)
        return xl.Session(ir).report()

    whole, sharded = estimate(1), estimate(4)
    assert whole.peak_tile_bytes - sharded.peak_tile_bytes > 0.7 * 2**24 / 1472
    assert sharded.cycles_by_kind["links"] > whole.cycles_by_kind.get("links", 0)


def test_a_buffer_lasts_from_run_to_run_and_into_a_copy(ir):
    buffer, row = xl.remote_buffer((2,), xl.float32, 3), xl.h2d_stream((), xl.int32)

    def add(i):
        ops.remote_store(buffer, i, ops.remote_load(buffer, i) + 1)
        return i

    ops.repeat(ir.create_graph(add, spec(dtype=xl.int32)), 2, ops.host_load(row))
    sink = addons.host_store(ops.remote_load(buffer, 1))
    with xl.Session(ir) as session:
        assert [session.run({row: i})[sink][0] for i in (1, 2, 1)] == [2, 2, 4]
        for outside in (3, -1):
            with pytest.raises(tilegrad.Error, match="range"):
                session.run({row: outside})
        with copy.copy(session) as twin:
            assert twin.run({row: 1})[sink][0] == session.run({row: 1})[sink][0] == 6
    session, row, sink = pickle.loads(pickle.dumps((session, row, sink)))
    with session:
        assert session.run({row: 1})[sink][0] == 8


def test_what_does_not_fit_a_buffer_is_refused(ir):
    buffer = xl.remote_buffer((2,), xl.float32)
    t = xl.remote_variable([1.0, 2], buffer)
    for fault, phrase in [
        (lambda: t + 1, "is in a remote buffer"),
        (lambda: ops.remote_load(buffer, 1), "has no row 1"),
        (lambda: ops.remote_store(buffer, 0, fed([1, 2])), "does not match the rows"),
        (lambda: xl.remote_variable([1.0, 2], buffer), "already holds"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            fault()


def test_the_host_has_a_grouped_and_sharded_variable_whole(four):
    data, groups = normal(2, 2, 3), four.replica_grouping(stride=2, group_size=2)
    buffer = xl.replica_sharded_buffer((2, 3), xl.float32, groups, entries=2)
    t = xl.remote_replica_sharded_variable(data, buffer, 1, replica_grouping=groups)
    shard = ops.remote_load(buffer, 1)
    sinks = [
        addons.host_store(y)
        for y in (shard, collectives.replicated_all_gather(shard, group=groups))
    ]
    ops.remote_store(buffer, 1, shard * 2)
    with xl.Session(four) as session:
        session.write_variable_data(t, data + 1)
        found = session.run()
    expected = (data + 1)[[0, 1, 0, 1], [0, 0, 1, 1]], (data + 1)[[0, 1, 0, 1]], 2 * data + 2
    assert_all_close([*map(found.get, sinks), session.get_tensor_data(t)], expected)


def test_collectives_join_and_cut(four):
    t, pairs = on_each(data := normal(4, 2, 6)), four.replica_grouping(group_size=2)
    found = evaluate(
        collectives.replicated_all_gather(t, axis=1, group=pairs),
        collectives.replicated_all_gather(t, output_shape="new_axis"),
        collectives.replica_sharded_slice(t),
        collectives.replicated_reduce_scatter(t, "mean"),
    )
    joined = [np.concatenate(data[i : i + 2], 1) for i in (0, 0, 2, 2)]
    own = data.reshape(4, 4, 3)[range(4), range(4)]
    assert_all_close(found, [joined, [data] * 4, own, data.mean(0).reshape(4, 3)])


def test_a_reduction_is_cut_where_its_group_divides_it(four):
    pairs, a, b = four.replica_grouping(group_size=2), normal(4, 2, 3), normal(4, 3)
    tensors, groups = (
        NamedTensors(b=on_each(b), a=on_each(a)),
        NamedReplicaGrouping(a=pairs, b=pairs),
    )
    assert [rts.replica_sharded_spec(t, pairs).meta_shape for t in (tensors.a, tensors.b)] == [
        (2, 3),
        (),
    ]
    reduce, names = rts.reduce_replica_sharded_graph(tensors, shard_groups=groups)
    shards = NamedTensors.pack(names, reduce.bind(tensors).call())
    gather, _ = rts.all_gather_replica_sharded_graph(shards, replica_groups=groups)
    found = evaluate(shards.a, *gather.bind(shards).call())
    assert_all_close(found, [a.sum(0)[[0, 1, 0, 1]], [a.sum(0)] * 4, [b.sum(0)] * 4])


def test_each_group_takes_a_sample_and_has_its_own_accumulator(four):
    class Scale(addons.Module):
        def build(self, x):
            pairs = four.replica_grouping(group_size=2)
            return x * self.add_variable_input("w", [1.0, 2.0], replica_grouping=pairs)

    factories, forward = Scale().create_graph(spec())
    totals, _ = addons.autodiff_with_accumulation(
        forward, forward.args.tensors, replica_groupings=factories.replica_groupings
    )
    assert totals.accum.w.replica_grouping.num_groups == 2
    assert totals.copy().pop("accum.w") is totals.accum.w and totals.keys()[0] == "accum"
    assert evaluate(*forward.bind(factories.init()).call(3.0))[0].tolist() == [3, 3, 6, 6]


def test_each_serialised_step_has_its_own_seed_which_its_gradient_shares(ir):
    class Dropout(addons.Module):
        def build(self, x, seed):
            return ops.dropout(x, seed, 0.25)

    ir.num_host_transfers = 2
    _, forward = Dropout().create_graph(spec(1000), spec(2, dtype=xl.uint32))
    x, seed = forward.graph.inputs
    backward = addons.recompute_graph(addons.autodiff(forward, grads_required=[x]))
    source, sinks = (
        xl.h2d_stream((1000,), xl.float32),
        [xl.d2h_stream((1000,), xl.float32) for _ in "yx"],
    )
    results = forward.graph.outputs[0], backward.graph.outputs[0]
    loads = {x: source, backward.graph.inputs[0]: source}
    there, back = addons.batch_serialise_fwd_and_grad(
        forward,
        backward,
        NamedTensors(),
        2,
        loads,
        dict(zip(results, sinks, strict=True)),
        {},
        seed,
    )
    there.graph.call(0, xl.variable(xl.create_seeds(1)))
    back.graph.call(0)
    for device in ("cpu", "ipu_model"):
        with xl.Session(ir, device) as session:
            y, dx = map(session.run({source: np.ones((2, 1000))}).get, sinks)
        assert (y == dx).all() and (y[0] != y[1]).any() and y.max() == pytest.approx(4 / 3)
        assert (y == 0).mean() == pytest.approx(0.25, abs=0.04)


def test_recomputation_keeps_only_the_inputs():
    def estimate(transform):
        with (ir := xl.Ir()).main_graph:
            x = ops.host_load(xl.h2d_stream((2**20,), xl.float32))
            forward = addons.GraphWithNamedArgs(
                ir.create_graph(lambda x: ops.sin(ops.exp(ops.tanh(x))), x)
            )
            backward, calls = transform(addons.autodiff(forward)), []
            for _ in range(8):
                calls.append(forward.call_with_info(x))
                x = calls[-1].outputs[0]
            for call in reversed(calls):
                (x,) = backward.call(x, args=backward.grad_graph_info.inputs_dict(call))
            addons.host_store(x)
        return devices.estimate(ir)

    kept, again = estimate(lambda graph: graph), estimate(addons.recompute_graph)
    assert kept.peak_tile_bytes - again.peak_tile_bytes > 3 * 2**22 / 1472
    assert again.cycles > kept.cycles


def test_a_pipeline_accumulates_over_its_steps_on_two_ipus(ir):
    ir.num_host_transfers, data = 3, normal(3, 4, 2)
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    source = xl.h2d_stream((4, 2), xl.float32)
    factories, forward = Dense().create_graph(source.spec)
    totals, backward = addons.autodiff_with_accumulation(forward, forward.args.tensors)
    weights, means = factories.init(), totals.init()
    with addons.pipelined_execution(3) as pipeline:
        with pipeline.stage(0), xl.ipu(0):
            call = forward.bind(weights).call_with_info(ops.host_load(source))
            y = call.parent_output(0).copy_to_ipu(1)
        with pipeline.stage(1), xl.ipu(1):
            dy = (y * 2).copy_to_ipu(0)
        with pipeline.stage(2), xl.ipu(0):
            stashed = pipeline.stash_and_restore_activations(call, backward.grad_graph_info)
            backward.bind(means).call(dy, args=stashed)
    with xl.Session(ir, "ipu_model") as session:
        session.run({source: data})
    expected = (data.swapaxes(1, 2) @ (2 * (data @ normal(2, 2) + normal(2)))).mean(0)
    assert_all_close([session.get_tensor_data(means.accum.w)], [expected])
    assert session.report().ipus == 2 and session.report().cycles_by_kind["links"] > 0


def test_pooling_and_layers_give_pytorchs_values(ir):
    x, theirs = fed(data := normal(2, 3, 7, 7)), torch.tensor(data)
    factories, norm = addons.layers.LayerNorm().create_graph(x)
    found = evaluate(
        ops.max_pool(x, (3, 3), (2, 2), (1, 1, 1, 1)),
        ops.average_pool(x, (3, 2), padding=(1, 0, 1, 0)),
        *norm.bind(factories.init()).call(x),
    )
    average = F.avg_pool2d(theirs, (3, 2), 1, (1, 0), count_include_pad=False)
    assert_all_close(found, [F.max_pool2d(theirs, 3, 2, 1), average, F.layer_norm(theirs, (7,))])


def test_an_embedding_in_groups_adds_up_to_the_whole(four):
    layer = addons.layers.Embedding(
        xl.float32, 50, 3, replica_grouping=four.replica_grouping(group_size=1)
    )
    indices = xl.constant([0, 17, 49]) - on_each(layer.offsets)
    factories, graph = layer.create_graph(indices)
    (rows,) = graph.bind(weights := factories.init()).call(indices)
    total, table = evaluate(collectives.replicated_all_reduce(rows), weights.weight)
    assert_all_close([total[0]], [table.reshape(64, 3)[[0, 17, 49]]])


def test_a_task_session_resumes_from_a_checkpoint_or_another(four, tmp_path):
    inputs, outputs = (
        addons.InputStreams(x=((2,), xl.float32)),
        addons.OutputStreams(y=((2,), xl.float32)),
    )
    total = xl.replica_sharded_variable(np.zeros(8, np.float32))
    total += ops.host_load(inputs.x)
    ops.host_store(outputs[0], total)
    first, second, third = (
        addons.TaskSession(inputs, outputs, NamedTensors(total=total), ir=four) for _ in range(3)
    )
    with first:
        first.run({inputs["x"]: addons.array_munging.shard(np.arange(8.0), 4, 0)})
        first.save_checkpoint(tmp_path / "step_1")
    second.load_checkpoint(tmp_path / "step_1")
    third.load_from_session(second)
    with third:
        found = third.run({inputs.x: addons.array_munging.repeat(np.ones(2), 4)})[outputs.y]
    assert found.ravel().tolist() == list(range(1, 9))
