"""Several IPUs: each option moves cycles or memory the way it does on the machine."""

import copy
from functools import partial

import pytest
import torch

import tilegrad
from tests.device_sim.simulated import Calling, Stack, held, simulator, trained
from tilegrad import TensorLocationSettings


def pipelined(accumulation=16, strategy=tilegrad.PipelinedExecution):
    strategy = strategy(tilegrad.AutoStage.AutoIncrement)
    return simulator(accumulation=accumulation).setExecutionStrategy(strategy)


def four_stages(width=1024):
    with torch.device("meta"):
        return Stack(width).on_ipus(0, 1, 2, 3)


def test_a_pipeline_runs_at_the_pace_of_its_slowest_ipu():
    few, many = (trained(four_stages(), pipelined(n), rows=256) for n in (10, 1010))
    work = [
        sum(
            sum(task.cycles.values())
            for task in few.operations
            if task.ipu == i and task.phase != "update"
        )
        for i in range(4)
    ]
    assert (many.cycles - few.cycles) / 1000 == pytest.approx(max(work), rel=1e-3)
    assert 10 * max(work) < few.cycles - few.cycles_by_phase["update"] < (10 + 6) * max(work)
    assert len(many.timeline) == len(few.timeline)
    for parts in (many.cycles_by_kind, many.cycles_by_phase, many.cycles_by_layer):
        assert sum(parts.values()) == many.cycles


def test_sharded_ipus_take_turns():
    report = trained(four_stages(), pipelined(100, tilegrad.ShardedExecution), rows=256)
    work = sum(sum(task.cycles.values()) for task in report.operations if task.phase != "update")
    assert report.cycles - report.cycles_by_phase["update"] == pytest.approx(100 * work, rel=1e-3)
    assert report.cycles > 2 * trained(four_stages(), pipelined(100), rows=256).cycles
    assert not held(report, "pipeline stashes")


def test_a_stage_stashes_its_input_until_the_gradient_returns():
    report, size = trained(four_stages(), pipelined(), rows=1472), 4 * 1024
    assert [held(report, "pipeline stashes", i) for i in range(4)] == [
        7 * size,
        5 * size,
        3 * size,
        0,
    ]


def test_without_recomputation_a_stage_stashes_every_activation():
    options = pipelined()
    options._Popart.set("autoRecomputation", 0)
    usual, stored = (trained(four_stages(), o, rows=1472) for o in (pipelined(), options))
    assert held(stored, "pipeline stashes") == pytest.approx(
        3 * held(usual, "pipeline stashes"), rel=0.1
    )
    assert "recompute" not in stored.cycles_by_phase and stored.cycles < usual.cycles


def test_an_inference_pipeline_fills_over_the_device_iterations():
    x = torch.zeros(256, 1024, device="meta")
    one, many = (
        tilegrad.estimate(four_stages(), x, options=pipelined(1).deviceIterations(n))
        for n in (1, 100)
    )
    assert many.samples_per_second > 1.5 * one.samples_per_second
    assert "deviceIterations is at least 4" in one.advice[0]


def test_a_tied_weight_is_shared_on_one_ipu_and_travels_between_two():
    reports = []
    for last in (0, 2):
        model = Stack(1024, 3).on_ipus(0, 1, last)
        model.layers[2][2].weight = model.layers[0][0].weight
        reports.append(trained(model, pipelined()))
    shared, apart = (sum(task.cycles.get("links", 0) for task in r.operations) for r in reports)
    crossing = 4 * 1024**2 / 29.2e9 * 1.33e9
    assert shared < crossing < 2 * crossing < apart
    assert held(reports[0], "weights") == pytest.approx(
        1.5 * held(reports[0], "weights", 1), rel=0.1
    )


@pytest.mark.parametrize(("replicas", "rate"), [(2, 29.2e9), (64, 29.2e9), (256, 10.6e9)])
@pytest.mark.parametrize("collectives", [1, 8])
def test_replicas_sum_their_gradients_round_a_ring(replicas, rate, collectives):
    model, options = Stack(1024, 2), simulator().replicationFactor(replicas)
    if collectives == 1:
        options._Popart.set("replicatedCollectivesSettings.mergeAllReduceCollectives", True)
    report = trained(model, options)
    size = 4 * sum(p.numel() for p in model.parameters())
    seconds = 2 * (replicas - 1) * (size / replicas / rate + collectives * 2.5e-6)
    assert report.cycles_by_kind["links"] == pytest.approx(seconds * 1.33e9, rel=1e-4)
    assert (report.ipus, report.samples) == (replicas, 64 * replicas)


@pytest.mark.parametrize(
    ("kind", "role"),
    [
        ("Optimizer", "optimizer state"),
        ("Weight", "weights"),
        ("Accumulator", "gradient accumulators"),
        ("Activation", "activations"),
    ],
)
def test_streaming_memory_trades_cycles_for_tile_memory(kind, role):
    options = simulator(accumulation=2)
    before = trained(Stack(512, 4), options, rows=2048)
    setter = getattr(options.TensorLocations, f"set{kind}Location")
    setter(TensorLocationSettings().useOnChipStorage(False))
    after = trained(Stack(512, 4), options, rows=2048)
    assert held(after, role) < held(before, role) / 2
    assert after.cycles_by_kind["host"] > before.cycles_by_kind["host"]
    assert after.memory[0].streaming_bytes > 0 == before.memory[0].streaming_bytes


def test_a_target_may_have_no_streaming_memory():
    options = simulator("c600")
    options.TensorLocations.setWeightLocation(TensorLocationSettings().useOnChipStorage(False))
    with pytest.raises(tilegrad.Error, match="no streaming memory"):
        trained(Stack(), options)


@pytest.mark.parametrize(
    ("kind", "role"), [("Optimizer", "optimizer state"), ("Weight", "weights")]
)
def test_sharding_divides_state_among_the_replicas(kind, role):
    options = simulator().replicationFactor(4)
    whole = trained(Stack(2048, 1), options)
    setter = getattr(options.TensorLocations, f"set{kind}Location")
    setter(TensorLocationSettings().useReplicatedTensorSharding(True))
    sharded = trained(Stack(2048, 1), options)
    assert held(sharded, role) == pytest.approx(held(whole, role) / 4, rel=0.15)
    assert (sharded.cycles_by_kind["links"] > 1.1 * whole.cycles_by_kind["links"]) == (
        kind == "Weight"
    )


def test_phases_keep_little_on_the_chip_and_parallel_ones_load_meanwhile():
    def phased(strategy, *ipus):
        options = simulator().setExecutionStrategy(strategy(*map(str, range(4))))
        return trained(Stack(1024).on_ipus(*ipus), options, rows=256)

    serial = phased(tilegrad.SerialPhasedExecution, 0, 0, 0, 0)
    parallel = phased(tilegrad.ParallelPhasedExecution, 0, 1, 0, 1)
    plain = trained(Stack(1024), rows=256)
    assert serial.memory[0].always_live_bytes < plain.memory[0].always_live_bytes / 2
    assert plain.cycles < parallel.cycles < serial.cycles


def test_io_tiles_hide_transfers_but_do_not_compute():
    def layer(x, w):
        x = tilegrad.set_overlap_for_input(x, tilegrad.OverlapMode.OverlapDeviceIterationLoop)
        return (x @ w).sum()

    model, x = Calling(layer, w=torch.zeros(512, 16384, device="meta")), torch.zeros(512, 512)
    options = simulator().deviceIterations(8)
    plain = tilegrad.estimate(model, x, options=options)
    options.TensorLocations.numIOTiles(64)
    overlapped = tilegrad.estimate(model, x, options=options)
    assert len(overlapped.memory[0].tile_peaks) == 1472 - 64
    assert overlapped.cycles_by_kind["host"] < plain.cycles_by_kind["host"] / 10


@pytest.mark.parametrize(
    ("target", "replicas", "stages", "links"),
    [("bow", 4, 1, 1), ("bow", 16, 1, 4), ("bow", 4, 2, 2), ("c600", 4, 1, 4)],
)
def test_replicas_get_no_more_than_their_machines_links_carry(target, replicas, stages, links):
    model = torch.nn.Sequential(torch.nn.ReLU(), Calling(torch.sum))
    tilegrad.BeginBlock(model[1], ipu_id=stages - 1)
    options = pipelined(1).ipuTarget(target).replicationFactor(replicas).deviceIterations(1000)
    report = tilegrad.estimate(model, torch.zeros(1, 2**22, device="meta"), options=options)
    assert 0.9 < report.samples_per_second * 4 * 2**22 / (links * 5.5e9) <= 1 + 1e-6


def test_replicas_wait_for_each_other_only_once_the_hosts_link_is_full():
    def cycles(replicas):
        options, weights = simulator().replicationFactor(replicas), torch.zeros(512, 16384)
        model = Calling(lambda x, w: (x @ w).sum(), w=weights.to("meta"))
        return tilegrad.estimate(model, torch.zeros(128, 512), options=options).cycles

    assert cycles(2) == cycles(1) < cycles(4)


def test_the_output_mode_and_synthetic_data_change_the_hosts_share():
    def host(options):
        report = tilegrad.estimate(
            Calling(torch.exp), torch.zeros(2**20), options=options.deviceIterations(8)
        )
        return report.cycles_by_kind["host"]

    assert host(simulator().outputMode(tilegrad.OutputMode.Final)) == pytest.approx(
        host(simulator()) * 9 / 16, abs=2
    )
    assert host(simulator().enableSyntheticData(True)) == 0


def test_dithering_spreads_what_does_not_fill_the_chip():
    options = simulator()
    plain = trained(Stack(176, 8), options, rows=16)
    options.Training.setConvolutionDithering(True)
    assert trained(Stack(176, 8), options, rows=16).peak_tile_bytes < plain.peak_tile_bytes


def test_placement_never_changes_the_values():
    model, x = Stack(8), torch.randn(14, 8)
    placed = copy.deepcopy(model).on_ipus(0, 1, 2, 3)
    losses = [tilegrad.trainingModel(m, pipelined(7))(x) for m in (model, placed)]
    torch.testing.assert_close(
        (losses[0], model.state_dict()), (losses[1], placed.state_dict()), rtol=0, atol=0
    )


def test_small_tensors_stay_whole_and_on_the_chip():
    def report(location):
        (options := simulator().replicationFactor(2)).TensorLocations.setWeightLocation(location)
        return trained(Stack(128, 1), options)

    def off_chip(least):
        location = TensorLocationSettings().useOnChipStorage(False).minElementsForOffChip(least)
        return report(location).memory[0].streaming_bytes

    def gathers(least):
        location = TensorLocationSettings().useReplicatedTensorSharding(True)
        tasks = report(location.minElementsForReplicatedTensorSharding(least)).operations
        return sum(task.name == "AllGather" and task.phase == "forward" for task in tasks)

    limits = (128, 129, 128**2 + 1)  # a bias has 128 elements
    assert list(map(off_chip, limits)) == [2 * 4 * 129 * 128, 2 * 4 * 128**2, 0]
    assert list(map(gathers, limits)) == [4, 2, 0]


@pytest.mark.parametrize(("setter", "task"), [("ToLoad", "Load"), ("ToStore", "Store")])
def test_io_tiles_hide_loads_or_stores(setter, task):
    def cycles(hidden):
        location = TensorLocationSettings().useOnChipStorage(False)
        getattr(location, f"useIOTiles{setter}")(hidden)
        (options := simulator()).TensorLocations.numIOTiles(32).setActivationLocation(location)
        tasks = trained(Stack(1024, 1), options).operations
        return {k: sum(t.cycles["host"] for t in tasks if t.name == k) for k in ("Load", "Store")}

    plain, hidden = cycles(False), cycles(True)
    assert hidden.pop(task) < 0.9 * plain.pop(task) and hidden == plain


def test_an_overlapped_result_and_an_anchor_change_the_hosts_share():
    def layer(x, w, mode):
        return tilegrad.set_overlap_for_output((x @ w).sum(1), tilegrad.OverlapMode(mode))

    def sent(mode="no_overlap", anchor=None):
        (options := simulator()).TensorLocations.numIOTiles(32)
        if anchor:
            options.anchorTensor("short", anchor)
        model = Calling(partial(layer, mode=mode), w=torch.zeros(512, 4096, device="meta"))
        tasks = tilegrad.estimate(model, torch.zeros(512, 512), options=options).operations
        return sum(task.cycles["host"] for task in tasks if task.name == "ToHost")

    assert sent("overlap_device_iteration_loop") == 0 < sent()
    assert sent(anchor="MatMul:0") - sent() == pytest.approx(4 * 512 * 4096 / 5.5e9 * 1.33e9, abs=2)


def test_phased_activations_leave_the_chip_unless_they_are_always_live():
    def streamed(strategy, *ipus):
        options = simulator().setExecutionStrategy(strategy)
        report = trained(Stack(64, 2).on_ipus(*ipus), options)
        return sum(memory.streaming_bytes for memory in report.memory)

    serial, parallel = tilegrad.SerialPhasedExecution, tilegrad.ParallelPhasedExecution
    staying = streamed(serial("0", "1").setTensorsLiveness(tilegrad.Liveness.AlwaysLive), 0, 0)
    assert staying == 3 * 4 * 4 * 65 * 64 < streamed(serial("0", "1"), 0, 0)  # weights and moments
    leaving = parallel("0", "1").sendTensorsOffChipAfterFwd()
    assert streamed(parallel("0", "1"), 0, 1) == staying < streamed(leaving, 0, 1)


def test_processes_count_as_replicas_and_more_of_them_make_no_more_work():
    (spread := simulator().replicationFactor(2)).Distributed.configureProcessId(0, 128)
    few, many, processes = (
        trained(Stack(64, 1), options)
        for options in (
            simulator().replicationFactor(2),
            simulator().replicationFactor(256),
            spread,
        )
    )
    assert processes.to_dict() == many.to_dict()
    assert (len(many.operations), len(many.memory)) == (len(few.operations), 1)
