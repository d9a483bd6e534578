"""Sessions, streams and replicas."""

import numpy as np
import pytest
import torch

import tilegrad
import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, evaluate, normal
from tilegrad.xl import addons, devices, ops


@pytest.fixture
def counter(ir):
    """A variable that each run adds 1 to."""
    ops.add_(t := xl.variable(np.float32([0])), 1)
    return t


@pytest.mark.parametrize("device", ["cpu", "ipu_model", "ipu_hw"])
def test_variables_last_across_runs_and_attachments(ir, counter, device):
    session = xl.Session(ir, device)
    assert session.ir is ir and not session.is_attached
    with session:
        with session:
            session.run()
        assert session.is_attached and session.run() == {}
        assert session.get_tensor_data(counter) == 2
        session.run()
    assert not session.is_attached and session.get_tensor_data(counter) == 3
    with session:
        session.run()
    assert session.get_tensor_data(counter) == 4
    assert xl.Session(ir).get_tensor_data(counter) == 0


def test_only_ipu_hw_says_that_there_is_no_hardware_and_only_once(ir, caplog):
    devices._say_that_there_is_no_hardware.cache_clear()
    for device, expected in [("cpu", 0), ("ipu_model", 0), ("ipu_hw", 1), ("ipu_hw", 1)]:
        xl.Session(ir, device)
        said = [r.name for r in caplog.records if "No hardware is involved" in r.message]
        assert said == ["tilegrad"] * expected
    with pytest.raises(ValueError, match="should be one of"):
        xl.Session(ir, "gpu")


def test_the_host_sees_only_what_was_downloaded(ir, counter):
    with xl.Session(ir, weights_to_host_on_exit=False) as session:
        session.run()
        session.weights_to_host()
        session.run()
        session.weights_from_host()
        assert session.get_tensor_data(counter) == 1
        session.run()
    assert session.get_tensor_data(counter) == 1


def test_writes_reach_the_device_now_or_on_entry(ir, counter):
    other, fixed = xl.variable(7), xl.constant(8)
    session = xl.Session(ir)
    session.write_variable_data(counter, np.float32([10]))
    with session:
        session.run()
        assert session.get_tensor_data(counter) == 11
        session.write_variables_data({counter: torch.tensor([20.0]), other: np.int32(9)})
        session.run()
    assert session.get_tensors_data([counter, other, fixed]) == {counter: 21, other: 9, fixed: 8}


def test_a_write_that_misfits_changes_nothing(ir, counter):
    other, computed = xl.variable(7), counter * 2
    session = xl.Session(ir)
    for wrong in (np.float64([1]), np.float32([1, 2])):
        with pytest.raises(ValueError, match="does not match"):
            session.write_variables_data({other: np.int32(0), counter: wrong})
    assert session.get_tensor_data(other) == 7
    with pytest.raises(TypeError, match="is not a variable"):
        session.get_tensor_data(computed)


def test_variables_may_trade_values(ir):
    a, b = xl.variable(1.0, name="a"), xl.variable(2.0, name="a.next")
    old = a * 1
    ops.var_updates.copy_var_update_(a, b)
    ops.var_updates.copy_var_update_(b, old)
    stream = addons.host_store(old)
    with xl.Session(ir) as session:
        assert session.run()[stream] == 1
    assert session.get_tensors_data([a, b]) == {a: 2, b: 1}


@pytest.mark.parametrize(
    ("transfers", "replicas", "leading"), [(1, 1, ()), (3, 1, (3,)), (1, 2, (2,)), (3, 2, (3, 2))]
)
def test_host_shapes_leave_out_ones(ir, transfers, replicas, leading):
    ir.num_host_transfers, ir.replication_factor = transfers, replicas
    source, sink = xl.h2d_stream([4], xl.float32, "x"), xl.d2h_stream([4], xl.float32)
    xl.h2d_stream([1], xl.float32, "unused")
    graph = ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source, "x") * 2))
    for _ in range(transfers):
        ops.call(graph)
    assert (source.tensor_id, source.shape, source.dtype) == ("x", (4,), xl.float32)
    assert source.spec == sink.spec == xl.TensorSpec((4,), xl.float32)
    with xl.Session(ir) as session:
        assert session.expected_inputs() == [source]
        assert session._full_input_shape(source.shape) == (*leading, 4)
        for seed in range(2):
            data = normal(*leading, 4, seed=seed)
            assert_all_close(session.run({source: data}).values(), [data * 2])


@pytest.mark.parametrize(("count", "expected"), [(2, [10, 21, 0]), (5, [13, 24, 32])])
def test_streams_wrap_around_and_unwritten_slices_are_zero(ir, count, expected):
    ir.num_host_transfers = 3
    source, sink = xl.h2d_stream((), xl.int32), xl.d2h_stream((), xl.int32)
    for i in range(count):
        ops.host_store(sink, ops.host_load(source) + i)
    with xl.Session(ir) as session:
        assert session.run({source: [10, 20, 30]})[sink].tolist() == expected


def test_inputs_may_be_wider_strided_or_pytorchs(ir):
    data, stream, t = addons.host_load(torch.arange(6).reshape(2, 3), xl.uint32, "labels")
    assert (data.dtype, stream.shape, t.name) == (np.uint32, (2, 3), "labels")
    sink = addons.host_store(t)
    with xl.Session(ir) as session:
        for given in (data, torch.arange(6).reshape(2, 3), np.asfortranarray(data)):
            assert session.run({stream: given})[sink].tolist() == data.tolist()
        with pytest.raises(TypeError, match="was given int64"):
            session.run({stream: data.astype(np.int64)}, downcast_inputs=False)
        with pytest.raises(TypeError, match="was given float64"):
            session.run({stream: data * 0.5})
        with pytest.raises(TypeError, match="do not fit uint32"):
            session.run({stream: np.full((2, 3), -1)})


def test_runs_that_misfit(ir):
    data, stream, t = addons.host_load(np.zeros(2), xl.float32, "x")
    for wrong in (xl.d2h_stream((3,), xl.float32), xl.d2h_stream((2,), xl.int32)):
        with pytest.raises(ValueError, match="does not match"):
            ops.host_store(wrong, t)
    session = xl.Session(ir)
    with pytest.raises(ValueError, match="Must be attached to device"):
        session.run({stream: data})
    with session:
        for inputs in ({}, {stream: data, xl.h2d_stream((2,), xl.float32): data}):
            with pytest.raises(ValueError, match="Unexpected/Missing"):
                session.run(inputs)
        with pytest.raises(ValueError, match="Shape mismatch for input stream"):
            session.run({stream: data[None]})


def test_a_failed_run_names_the_line_and_changes_nothing(ir, counter):
    _, stream, index = addons.host_load(0, xl.int32)
    addons.host_store(ops.gather(counter, index))
    with xl.Session(ir) as session, pytest.raises(tilegrad.Error, match="out of range") as caught:
        session.run({stream: 5})
    assert "ops.gather(counter, index)" in caught.value.location
    assert session.get_tensor_data(counter) == 0


def test_replicas_start_alike_and_then_keep_their_own_values(ir):
    ir.replication_factor = 3
    total, stream = xl.variable(100.0), xl.h2d_stream((), xl.float32)
    total += ops.host_load(stream)
    sink = addons.host_store(total)
    with xl.Session(ir) as session:
        session.run({stream: [1.0, 2.0, 3.0]})
        assert session.get_tensor_data(total) == 101
        assert session.run({stream: [1.0, 2.0, 3.0]})[sink].tolist() == [102, 104, 106]


@pytest.mark.parametrize(
    ("name", "judge"),
    {
        "add": np.sum,
        "mean": np.mean,
        "mul": np.prod,
        "min": np.min,
        "max": np.max,
        "logical_and": np.all,
        "logical_or": np.any,
        "square_add": lambda x, axis: (x * x).sum(axis),
    }.items(),
)
def test_every_replica_receives_the_reduction(ir, name, judge):
    ir.replication_factor = 3
    data, stream = np.maximum(normal(3, 16), 0), xl.h2d_stream((16,), xl.float32)
    kept, changed = ops.host_load(stream), ops.host_load(stream)
    result = ops.collectives.replicated_all_reduce(kept, name)
    ops.collectives.replicated_all_reduce_(changed, op=name)
    expected = np.stack([judge(data, axis=0)] * 3)
    assert_all_close(
        evaluate(kept, result, changed, inputs={stream: data}), [data, *[expected] * 2]
    )


def test_a_group_reduces_among_its_members(ir):
    ir.replication_factor = 8
    group, stream = ir.replica_grouping(stride=2, group_size=2), xl.h2d_stream((), xl.int32)
    t = ops.collectives.replicated_all_reduce_(ops.host_load(stream), group=group)
    assert evaluate(t, inputs={stream: range(8)})[0].tolist() == [2, 4, 2, 4, 10, 12, 10, 12]
    with pytest.raises(ValueError, match="do not divide 8 replicas"):
        ir.replica_grouping(group_size=3)
    with pytest.raises(ValueError, match="should be one of"):
        ops.collectives.replicated_all_reduce(t, "median")
