"""Bad checkpoints, saved executables, data, targets and options are refused under a memory cap."""

import io
import json
import os
import pickle
import re
import struct
import zipfile
import zlib
from functools import cache, partial
from pathlib import Path

import onnx
import pytest
from numpy.lib import format as npy

import tilegrad
from tests.faults.confinement import command, complaint, confined, refusal
from tests.runtime.interchange.onnx_models import SquaredError, model_of
from tilegrad import Options, Target, eager

MODEL = model_of("g (float[N,2] x) => (float[N,2] y) { y = Mul(x, w) }", w=(2,))
BATCH = eager.ones(3, 2), eager.ones(3, 2)
ROOT = Path(__file__).parents[2]
TRAIN = partial(command, "train", "m.onnx", "bad", "--epochs", 1, "--target", "y", "--json")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")


def executor(options=None):
    return tilegrad.trainingModel(SquaredError(MODEL), options)


def sparse(start, size):
    Path("bad").write_bytes(start)
    os.truncate("bad", len(start) + size)


def checkpoint(shape, size, **metadata):
    """A whole checkpoint, but for its last tensor, whose bytes are a hole in the file."""
    tilegrad.inferenceModel(SquaredError(MODEL)).saveCheckpoint("bad")
    data = Path("bad").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    first, last = header["net.w"]["data_offsets"]
    assert start + last == len(data)
    header["net.w"] |= {"shape": shape, "data_offsets": [first, first + size]}
    header["__metadata__"] |= metadata
    text = json.dumps(header).encode()
    sparse(len(text).to_bytes(8, "little") + text + data[start : start + first], size)


@cache
def deflated_zeros():
    packer = zlib.compressobj(wbits=-15)
    return packer.compress(bytes(2**24)) + packer.flush(zlib.Z_FULL_FLUSH)


def archive(members, bomb=None, method=zipfile.ZIP_STORED):
    """The member named `bomb` goes on with 16 GB of zeros."""
    with zipfile.ZipFile("bad", "w", method) as file:
        for name, data in members.items():
            if name != bomb:
                file.writestr(name, data)
                continue
            packer = zlib.compressobj(wbits=-15)
            start = packer.compress(data) + packer.flush(zlib.Z_FULL_FLUSH)
            file.writestr(name, start + deflated_zeros() * 2**10 + packer.flush())
            member = file.getinfo(name)
            member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, len(data) + 2**34


def header(shape, descr="<f4"):
    fields = {"shape": shape, "descr": descr, "fortran_order": False}
    npy.write_array_header_1_0(data := io.BytesIO(), fields)
    return data.getvalue()


ABOUT, ROWS = b'{"format": 1}', header((4, 2)) + bytes(32)
READERS = {
    "checkpoint": lambda: tilegrad.inferenceModel(SquaredError(MODEL)).loadCheckpoint("bad"),
    "executable": lambda: executor().loadExecutable("bad"),
    "load": lambda: tilegrad.load("bad", trusted=True),
    "data": TRAIN,
    "target": lambda: Target.load("bad"),
    "options": lambda: Options().loadFromFile("bad"),
    "json": lambda: Options().from_json(Path("bad").read_text()),
}
BAD = [
    ("checkpoint", lambda: checkpoint([10**9] * 2, 8), "damaged"),
    ("checkpoint", lambda: checkpoint([2**29], 2**31), r"float32\[536870912\] there"),
    ("checkpoint", lambda: checkpoint([2**34], 2**36), "memory"),
    ("checkpoint", lambda: checkpoint([2], 8, version="9" * 5000), "format version 9999"),
    ("checkpoint", lambda: sparse(struct.pack("<Q", 2**30), 2**30), "damaged"),
    ("checkpoint", struct.pack("<Q", 10**5) + b"[" * 10**5, "damaged"),
    ("executable", lambda: archive({"about.json": ABOUT}, "about.json"), "would unpack to"),
    ("executable", lambda: archive({"about.json": ABOUT, "program": b""}, "program"), "unpack"),
    ("executable", lambda: archive({"about.json": b"[" * 10**5}), "is damaged"),
    ("executable", lambda: archive({"about.json": ABOUT}, method=zipfile.ZIP_BZIP2), "deflate"),
    ("executable", lambda: archive({"about.json": '{"format": 1, "rng_state": "ab"}'}), "random"),
    ("load", lambda: archive({"about.json": ABOUT, "model.pickle": b""}, "model.pickle"), "unpack"),
    ("load", lambda: archive({"about.json": ABOUT, "model.pickle": b"cos\nNet\n."}), "classes"),
    ("data", lambda: archive({"x.npy": header((10**12, 2)), "y.npy": ROWS}), "claims the shape"),
    ("data", lambda: archive({"x.npy": header((-4, -2)) + bytes(32), "y.npy": ROWS}), "claims"),
    ("data", lambda: archive({"x.npy": header((2**31, 2)), "y.npy": ROWS}, "x.npy"), "samples"),
    ("data", lambda: archive({"x.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff"}, "x.npy"), "start as"),
    ("data", lambda: archive({"x.npy": header((4, 2), "O"), "y.npy": ROWS}), "is a pickle"),
    ("target", b"tiles = 1_000_000_000_000", "at most 65536 tiles"),
    ("target", b"clock_hz = nan", "clock_hz must be"),
    ("target", b"clock_hz = inf", "clock_hz must be"),
    ("target", b'base = "bad"', "must be one of mk1"),
    ("target", b"tiles = " + b"[\n" * 5000, "recursion"),
    ("target", b"a." * 30_000 + b"a = 1", "a line has more than"),
    ("target", b"name = [" + b"1," * 900 + b"]", "must be a string"),
    ("options", b"loadFromFile('bad')", "loadFromFile is not known"),
    ("options", b"deviceIterations(" + b"1+" * 10**5 + b"1)", "too deeply"),
    ("options", b"deviceIterations(" + b"-" * 10**5 + b"1)", "too deeply"),
    ("options", b"deviceIterations(0x" + b"f" * 10**5 + b")", "64 bits"),
    ("options", b"setExecutionStrategy(Phase('a').stage(3))", "line 1"),
    ("json", b"[" * 10**5, "too deeply"),
    ("json", b'{"deviceIterations": 1' + b"0" * 100 + b"}", "64 bits"),
    ("json", b" " * 2**21, "more than 1,048,576"),
]


@pytest.mark.parametrize(
    ("kind", "content", "cause"), BAD, ids=[f"{kind}: {cause}" for kind, _, cause in BAD]
)
def test_a_bad_file_is_refused_by_cause(kind, content, cause):
    content() if callable(content) else Path("bad").write_bytes(content)
    assert re.search(cause, refusal(READERS[kind]))


def test_data_is_unpacked_only_if_it_is_used_and_fits_in_memory():
    archive({"x.npy": ROWS, "y.npy": ROWS, "z.npy": header((2**31, 2))}, "z.npy")
    assert confined(TRAIN) == 0
    assert "GB of memory" in refusal(partial(TRAIN, "--input", "z", "--target", "z"))


@pytest.mark.parametrize(
    "make",
    [lambda: None, partial(os.mkdir, "bad"), partial(sparse, b"", 2**36)],
    ids=["absent", "folder", "64 GB of zeros"],
)
def test_what_is_no_such_file_at_all_is_named(make):
    make()
    messages = confined(lambda: [complaint(read) for k, read in READERS.items() if k != "json"])
    assert all("bad" in message for message in messages), messages


def test_a_missing_file_is_still_a_file_not_found_error():
    for kind in ("checkpoint", "load", "options"):
        with pytest.raises(FileNotFoundError):
            READERS[kind]()


def test_bad_json_changes_no_option():
    options = Options()
    text = '{"deviceIterations": 3, "Training.gradientAccumulation": 2, "speed": 1}'
    assert complaint(partial(options.from_json, text)) and repr(options) == repr(Options())


def test_bad_default_options_in_the_environment_get_one_line(monkeypatch):
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", "[" * 10**5)
    assert "too deeply" in refusal(partial(command, "estimate", "m.onnx"))


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_only_load_unpickles():
    wire = pickle.dumps(Tripwire())
    (step := executor(Options().enableExecutableCaching("cache")))(*BATCH)
    (entry,) = Path("cache").iterdir()
    entry.write_bytes(wire)
    executor(Options().enableExecutableCaching("cache"))(*BATCH)

    Path("bad").write_bytes(wire)
    assert all(complaint(read) for kind, read in READERS.items() if kind != "json")
    archive({"x.npy": header((4, 2), "O") + wire, "y.npy": ROWS})
    assert complaint(TRAIN)
    archive({"about.json": ABOUT, "program": wire, "model.pickle": wire})
    step.loadExecutable("bad")
    step(*(x[:2] for x in BATCH))
    assert not Path("unpickled").exists()

    assert complaint(READERS["load"]) and Path("unpickled").exists()
    assert "unpickles" in tilegrad.load.__doc__


def test_no_other_source_file_could_unpickle():
    ways = r"(import|from) (pickle|shelve|marshal|dill|joblib)|(np|numpy|torch)\.load\(|pickle=True"
    packages = ("compiler", "device_sim", "runtime", "tools/tilegrad_tools")
    sources = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in sources if re.search(ways, path.read_text())] == [
        "saved_executables.py"
    ]
