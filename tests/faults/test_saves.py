"""A kill or a full disk during any save leaves the previous file whole."""

import itertools
import os
import resource
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import tilegrad
from tests.faults.confinement import command, complaint, confined, start
from tests.runtime.interchange.onnx_models import SquaredError, model_of, normal
from tilegrad import eager
from tilegrad.backends.cpu import backend
from tilegrad.compiled import disk_cache
from tilegrad.storage import onnx_models as writing

TEXT = "g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }"
OUT, DRAFT = Path("out"), ".tilegrad-draft-"
BATCH = eager.ones(2, 64), eager.ones(2, 64)


def model(edition):
    return SquaredError(model_of(TEXT, w=normal(64, 64, seed=edition)))


def executor(edition, options=None):
    step = tilegrad.trainingModel(model(edition), options)
    step(*BATCH)
    return step


def report(edition, options=None):
    return tilegrad.estimate(model(0).net, eager.ones(edition + 1, 64), options=options)


def train(edition):
    onnx.save(model_of(TEXT, w=(64, 64)), "m.onnx")
    np.savez("data.npz", x=normal(4, 64), y=normal(4, 64))
    line = f"train m.onnx data.npz --validation 0 --epochs {edition + 1} --json -o out/m.onnx"
    return partial(command, *line.split(), "--checkpoint", "out/state", "--resume")


def export(edition):
    return partial(tilegrad.inferenceModel(model(edition).net).exportOnnx, "out/m.onnx", BATCH[0])


# Each prepares a save into OUT, whose files differ from one edition to the next.
SAVES = {
    "saveCheckpoint": lambda n: partial(executor(n).saveCheckpoint, "out/state"),
    "exportOnnx": export,
    "exportOnnx, external": export,
    "exportTrainingGraph": lambda n: partial(
        executor(n).exportTrainingGraph, "out/step.onnx", *(x[: n + 1] for x in BATCH)
    ),
    "executor.save": lambda n: partial(executor(n).save, "out/saved"),
    "OnnxModule.save": lambda n: partial(model(n).net.save, "out/m.onnx"),
    "OnnxModule.save, external": lambda n: partial(model(n).net.save, "out/m.onnx"),
    "Report.save": lambda n: partial(report(n).save, "out/report.json"),
    "Report.save_trace": lambda n: partial(report(n).save_trace, "out/trace.json"),
    "enableProfiling": lambda n: partial(report, n, tilegrad.Options().enableProfiling(OUT)),
    "tilegrad train": train,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OUT.mkdir()


def contents():
    """What each file means, where the bytes of equal files may differ."""

    def meaning(path):
        if path.name == "saved":
            return tilegrad.load(path, trusted=True).net.w.tolist()
        if path.name in ("state", "step.safetensors"):
            return {k: x.tolist() for k, x in load_file(path).items() if k != "random_state"}
        if ".onnx" in path.suffixes and path.suffix != ".data":  # with its external data
            return onnx.load(path, "protobuf").SerializeToString()
        return path.read_bytes()

    return {path.name: meaning(path) for path in OUT.iterdir() if not path.name.startswith(DRAFT)}


def on_a_disk_of(size, save, when_full=signal.SIG_IGN):
    signal.signal(signal.SIGXFSZ, when_full)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    return complaint(save)


def killed_at(number, save):
    """Dies before the renaming or removal of a file that has this number."""
    changes = itertools.count()

    def watch(event, arguments):
        if event in ("os.rename", "os.remove") and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    return complaint(save)


@pytest.mark.parametrize("name", SAVES)
def test_a_kill_or_a_full_disk_leaves_whole_files(name, monkeypatch):
    if "external" in name:
        monkeypatch.setattr(writing, "EMBEDDED_LIMIT", 2000)
    SAVES[name](0)()
    old, save = contents(), SAVES[name](1)
    assert any(name.endswith(".data") for name in old) == ("external" in name)
    shutil.copytree(OUT, "old")
    save()
    new, sizes = contents(), sorted(path.stat().st_size for path in OUT.iterdir())
    assert new != old

    def after(fault):
        shutil.rmtree(OUT)
        shutil.copytree("old", OUT)
        outcome, found = confined(fault), contents()
        if name == "exportTrainingGraph":  # a graph that is there matches the state
            pair = [found.get(key) for key in old]
            assert "step.onnx" not in found or pair in ([*old.values()], [new[key] for key in old])
            if "step.onnx.previous" in found:
                found.setdefault("step.onnx", found.pop("step.onnx.previous"))
        assert all(found[key] in (old[key], new[key]) for key in old.keys() & new)
        return outcome, found

    for size in {sizes[0] // 2, sizes[-1] - 100}:
        message, found = after(partial(on_a_disk_of, size, save))
        assert "Cannot write out/" in message and "File too large" in message
        assert sorted(os.listdir(OUT)) == sorted(old)
        assert found == old or name in ("enableProfiling", "tilegrad train")  # two saves each
    ended, found = after(partial(on_a_disk_of, sizes[0] // 2, save, signal.SIG_DFL))
    assert ended == signal.SIGXFSZ and found == old
    for number in itertools.count():
        ended, found = after(partial(killed_at, number, save))
        if ended != signal.SIGKILL:
            break
    assert number and ended == "" and found == new


@pytest.mark.parametrize("name", ["exportTrainingGraph", "OnnxModule.save, external"])
@pytest.mark.parametrize("failing", [0, 1])
def test_two_files_are_both_on_the_disk_before_either_is_replaced(name, failing, monkeypatch):
    def fsync(_):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "EMBEDDED_LIMIT", 2000)
    SAVES[name](0)()
    old, calls = {path: path.read_bytes() for path in OUT.iterdir()}, itertools.count()
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in complaint(SAVES[name](1))
    assert {path: path.read_bytes() for path in OUT.iterdir()} == old


def test_a_later_save_removes_only_drafts_that_were_abandoned():
    save = SAVES["saveCheckpoint"](0)
    assert [confined(partial(killed_at, 0, save)) for _ in range(2)] == [signal.SIGKILL] * 2
    abandoned, recent = OUT.iterdir()
    os.utime(abandoned, (time.time() - 25 * 3600,) * 2)
    save()
    assert set(OUT.iterdir()) == {recent, OUT / "state"}


def test_a_private_file_stays_private_and_a_pipe_is_not_replaced():
    step, path = executor(0), OUT / ("long" * 63)
    path.touch(0o600)
    step.saveCheckpoint(path)
    assert path.stat().st_mode & 0o777 == 0o600 and "net.w" in load_file(path)
    os.mkfifo("pipe")
    assert "not a file" in complaint(partial(step.saveCheckpoint, "pipe"))
    assert Path("pipe").is_fifo()


def cached_loss():
    return executor(0, tilegrad.Options().enableExecutableCaching(OUT))(*BATCH).item()


def test_a_fault_while_caching_costs_only_the_entry():
    expected, losses = executor(0)(*BATCH).item(), []

    def on_a_full_disk():
        on_a_disk_of(100, lambda: losses.append(cached_loss()))
        return losses

    assert confined(on_a_full_disk) == [expected] and not os.listdir(OUT)
    assert confined(partial(on_a_disk_of, 100, cached_loss, signal.SIG_DFL)) == signal.SIGXFSZ
    assert confined(partial(killed_at, 0, cached_loss)) == signal.SIGKILL
    assert not contents() and cached_loss() == expected
    (entry,) = OUT.glob("*.tilegrad")
    whole = entry.stat().st_size
    for size in (0, whole // 2, 2**36):  # the last is sparse
        os.truncate(entry, size)
        assert confined(cached_loss) == expected and entry.stat().st_size == whole


def test_processes_share_one_cache(monkeypatch):
    cache = disk_cache.DiskCache(str(OUT))

    def write():
        for _ in range(30):
            cache.put(entry.stem, image)

    def read():
        return [cache.get(entry.stem) == image for _ in range(300)]

    expected = executor(0)(*BATCH).item()
    assert [wait() for wait in [start(cached_loss) for _ in range(3)]] == [expected] * 3
    (entry,) = OUT.iterdir()
    image = cache.get(entry.stem)
    monkeypatch.setattr(backend, "lower_for_cpu", None)  # from here on, a miss fails
    monkeypatch.setattr(disk_cache, "logger", None)  # and so does a write that is given up
    waits = [start(job) for job in (write, write, read, cached_loss)]
    assert [wait() for wait in waits] == [None, None, [True] * 300, expected]
    assert list(OUT.iterdir()) == [entry]
