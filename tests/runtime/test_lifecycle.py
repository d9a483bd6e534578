"""Attaching, random state, timing, hooks, parsers, caching and saved executables."""

import gc
import json
import os
import signal
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, Summed, batched
from tilegrad.backends.cpu import backend
from tilegrad.compiled import disk_cache


def noisy(m, x):
    return (y := m.layer(x + torch.randn_like(x))), y.square().mean()


def wrapped(options=None):
    torch.manual_seed(0)
    model = Model(noisy, layer=nn.Linear(3, 2))
    return tilegrad.trainingModel(model, options, tilegrad.optim.Adam(model.parameters()))


X = torch.ones(4, 3)


@pytest.fixture
def lowerings(monkeypatch):
    count, lower = [], backend.lower_for_cpu
    monkeypatch.setattr(backend, "lower_for_cpu", lambda *args: (count.append(1), lower(*args)))
    return count


def test_detaching_keeps_everything_and_the_random_stream_goes_on():
    steady, step = (wrapped(tilegrad.Options().randomSeed(5)) for _ in range(2))
    for method in (
        step.detachFromDevice,
        step.attachToDevice,
        step.copyNamedBuffersToDevice,
        lambda: step.rng_state,
    ):
        with pytest.raises(tilegrad.Error, match="has not been compiled or has been destroyed"):
            method()
    results = [step(X)[0], step(X)[0]]
    with pytest.raises(tilegrad.Error, match="Device is already attached"):
        step.attachToDevice()
    step.detachFromDevice()
    assert (
        step.isCompiled() and not step.isAttachedToDevice() and not step.copyWeightsToHostIfNeeded()
    )
    with pytest.raises(tilegrad.Error, match="Device is not attached"):
        step.detachFromDevice()
    results += [step(X)[0], step(X)[0]]
    assert step.isAttachedToDevice() and not results[2].equal(results[0])
    assert_close(results, [steady(X)[0] for _ in range(4)], rtol=0, atol=0)
    step.destroy()
    assert not step.isAttachedToDevice()


def test_assigning_the_random_state_replays_it():
    step = tilegrad.inferenceModel(nn.Dropout(), batched(2).randomSeed(42))
    step.compile(x := torch.ones(100))
    state, first = step.rng_state, step(x)
    assert state[0] == 42 and not step(x).equal(first)
    step.rng_state = state
    assert step(x).equal(first)


def test_named_buffers():
    model = Model(lambda m, x: x + m.shift, {"shift": torch.zeros(1)})
    plain, named = (
        tilegrad.inferenceModel(model, o)
        for o in (None, tilegrad.Options().updatableNamedBuffers(["shift"]))
    )
    plain(X), named(X), model.shift.add_(1), named.copyNamedBuffersToDevice()
    assert named(X).equal(X + 1)
    with pytest.raises(tilegrad.Error, match="No named buffers marked as updatable"):
        plain.copyNamedBuffersToDevice()


def test_timing():
    step = wrapped(batched(2, 2))
    assert step.getLatency() == (0, 0, 0) and step.getPerfCounters()["output_complete"] == [[]]
    with pytest.raises(tilegrad.Error, match="compile the model before obtaining"):
        step.compilationTime()
    with pytest.raises(tilegrad.Error, match="Cycle count logging is disabled"):
        step.cycleCount()
    with pytest.raises(tilegrad.Error, match="run the model at least once"):
        wrapped(tilegrad.Options().logCycleCount(True)).cycleCount()
    step(X)
    counters, (least, most, mean) = step.getPerfCounters(), step.getComputeLatency()
    assert [len(counters[name]) for name in ("input", "output")] == [1, 2]
    assert 0 < least <= mean <= most and step.compilationTime().total_seconds() > 0
    assert counters["output"][0][3] - counters["input"][0][0] == pytest.approx(4 * mean, rel=1e-3)
    assert step.getHostIpuLatency() == step.getIpuHostLatency() == (0, 0, 0)


def test_compile_hooks_run_around_tracing(capsys):
    before = tilegrad.registerPreCompileHook(lambda: print("before"))
    after = tilegrad.registerPostCompileHook(lambda: print("after"))
    model = Model(lambda m, x: print("forward"))
    assert tilegrad.inferenceModel(model, batched(2))(X) is None
    before.remove(), after.remove(), tilegrad.inferenceModel(model)(X)
    assert capsys.readouterr().out.split() == ["before", "forward", "after", "forward"]
    with pytest.raises(RuntimeError, match="must be callable"):
        tilegrad.registerPreCompileHook(1)


def test_a_parser_carries_tensors_in_and_out():
    class Box:
        __slots__ = ("content",)

        def __init__(self, content):
            self.content = content

    class Parser(tilegrad.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.content

        def reconstruct(self, original_structure, tensor_iterator):
            return type(original_structure)(*tensor_iterator)

    tilegrad.registerCustomArgParser(Box, Parser())
    step = tilegrad.inferenceModel(Model(lambda m, box: Box(box.content * 2)), batched(2))
    crate = type("Crate", (Box,), {"__slots__": ()})
    assert [step(crate(X * n)).content.sum() for n in (1, 2)] == [24, 48]
    tilegrad.registerCustomArgParser(Box, None)


def test_a_terminal_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    wrapped(tilegrad.Options().modelName("Noise")).compile(X)
    assert "Compiling Noise" in capsys.readouterr().err
    wrapped(tilegrad.Options().showCompilationProgressBar(False)).compile(X)
    assert not capsys.readouterr().err


def test_the_cache_hits_only_for_the_same_program(tmp_path, lowerings, monkeypatch):
    def run(factor=2.0, iterations=1):
        def forward(m, x):
            return tilegrad.for_loop(2, lambda x: x * factor, [x])[0]

        options = batched(iterations).enableExecutableCaching(tmp_path / "cache")
        return (
            tilegrad.inferenceModel(Model(forward), options)(X.repeat(iterations, 1)).mean().item()
        )

    assert [run(), run(), len(lowerings)] == [4, 4, 1]
    assert [run(3.0), run(iterations=2), len(lowerings)] == [9, 4, 3]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-5] + b"wrong")
    assert [run(), run(), len(lowerings)] == [4, 4, 4]
    monkeypatch.setattr(disk_cache, "_version", lambda: "another")
    assert [run(), len(lowerings)] == [4, 5]


def test_a_saved_executor_goes_on_as_the_first_does(tmp_path, lowerings):
    (step := wrapped(batched(2)))(X)
    step.save(tmp_path / "new" / "saved")
    loaded = tilegrad.load(tmp_path / "new" / "saved", trusted=True)
    assert loaded.isCompiled() and loaded.layer.weight is not step.layer.weight
    assert_close([loaded(X), loaded.state_dict()], [step(X), step.state_dict()], rtol=0, atol=0)
    assert len(lowerings) == 1


def test_compiling_offline_and_loading_elsewhere(tmp_path, lowerings):
    offline = wrapped(tilegrad.Options().useOfflineIpuTarget().randomSeed(1))
    offline.compileAndExport(tmp_path, X)
    with pytest.raises(AssertionError, match="Trying to run a model on an offline device"):
        offline(X)
    loaded = tilegrad.load(
        tmp_path / "model.poptorch", lambda options: options.logCycleCount(True), trusted=True
    )
    assert loaded.options.log_cycle_count
    assert_close(loaded(X), wrapped(tilegrad.Options().randomSeed(1))(X))


def test_a_program_alone_goes_into_an_executor_of_ones_own(tmp_path, lowerings):
    wrapped().compileAndExport(path := tmp_path / "program", X, export_model=False)
    with pytest.raises(AssertionError, match="export_model=False"):
        tilegrad.load(path, trusted=True)
    (step := wrapped()).loadExecutable(path)
    nn.init.zeros_(step.layer.weight)
    assert step(X)[0].std(0).tolist() == [0, 0] and len(lowerings) == 1
    assert step(torch.ones(5, 3))[0].shape == (5, 2)


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    wrapped().compileAndExport(path := tmp_path / "saved", X)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(tilegrad.Error, match="is damaged"):
        tilegrad.load(path, trusted=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("about.json", json.dumps({"format": 99, "tilegrad": "9.9"}))
    with pytest.raises(AssertionError, match=r"version mismatch: tilegrad 9\.9"):
        tilegrad.load(path, trusted=True)


def test_a_file_of_format_1_still_loads():
    """It holds SGD at 0.5 on two iterations of `Summed`, whose weight is 1."""
    loaded = tilegrad.load(Path(__file__).with_name("saved_executable_1.zip"), trusted=True)
    assert loaded(torch.tensor([1.0, 2])).item() == 1 and loaded.w.item() == -0.5


def test_the_graph_can_be_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "step.onnx"))
    wrapped().compile(X)
    assert b"layer.weight" in (tmp_path / "step.onnx").read_bytes()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("uses_it", [False, True])
def test_a_forked_child_exits_and_the_parent_goes_on(uses_it, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    (step := wrapped())(X)
    if not (child := os.fork()):
        signal.alarm(30)
        is_fine = not uses_it or step(X)[1].isfinite()
        del step
        gc.collect()
        os._exit(0 if is_fine else 1)
    assert os.waitpid(child, 0)[1] == 0 and step(X)[1].isfinite()


@dataclass
class Pair:
    first: object


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (
            {"x": torch.ones(2)},
            r"Shape mismatch for x: expected torch.Size\(\[1\]\) but got torch.Size\(\[2\]\)",
        ),
        (
            {"x": torch.ones(1).long()},
            "Data type mismatch for x: expected torch.float32 but got torch.int64",
        ),
        ({"x": torch.ones(0, 2)}, r"Zero-sized tensors are unsupported \(Got shape \[0, 2\]\)"),
        ({"pair": [X, 1]}, "Type mismatch for pair"),
        ({"pair": (X,)}, "Length mismatch for pair"),
        ({"n": 3}, "Value mismatch for n: expected 5 but got 3"),
        ({"named": {"b": Pair(X), "z": X}}, r"Missing arguments: a\. Unexpected arguments: z\."),
        ({"named": {"b": Pair(X[0]), "a": X[0]}}, r"Shape mismatch for named\[b\]\[first\]"),
    ],
)
def test_an_ipu_runs_only_what_it_was_compiled_for(change, phrase):
    class Taker(nn.Module):
        def forward(self, x, pair, named, n=5):
            return x * n

    step = tilegrad.inferenceModel(Taker(), tilegrad.Options().useIpuModel(True))
    step(**(usual := {"x": torch.ones(1), "pair": (X, 1), "named": {"a": X[0], "b": Pair(X)}}))
    assert step(**usual | {"n": 5, "named": {"b": Pair(X), "a": X[1]}}) == 5
    with pytest.raises(tilegrad.Error, match=phrase):
        step(**usual | change)


def test_saving_needs_a_program_and_may_leave_the_random_state_out(tmp_path):
    step = wrapped(tilegrad.Options().randomSeed(5))
    with pytest.raises(tilegrad.Error, match="has not been compiled or has been destroyed"):
        step.save(tmp_path / "early")
    step(X)
    step.save(tmp_path / "with"), step.save(tmp_path / "without", save_rng_state=False)
    states = [
        tilegrad.load(tmp_path / name, trusted=True).rng_state for name in ("with", "without")
    ]
    assert states == [step.rng_state, [5, 0]] and step.rng_state != [5, 0]


def test_an_inference_model_is_loaded_as_one(tmp_path):
    tilegrad.inferenceModel(Summed()).compileAndExport(tmp_path / "saved", x=X)
    loaded = tilegrad.load(tmp_path / "saved", trusted=True)
    assert loaded(X) == loaded(X) == 12 and loaded.options.output_mode == tilegrad.OutputMode.All
