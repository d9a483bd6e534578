"""Mutates good files at random. A reader must take the result, or raise a `tilegrad.Error`.

FUZZ_ROUNDS=20000 makes a longer run.
"""

import contextlib
import dataclasses
import io
import json
import os
import random
import re
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilegrad
from tests.faults.confinement import complaint, confined
from tests.runtime.interchange.onnx_models import SquaredError, arrays, model_of, normal
from tilegrad import Options, Target, eager
from tilegrad_compiler.capture.onnx_files.structure import parts_of
from tilegrad_compiler.core.values import Value
from tilegrad_tools.ops import survey
from tilegrad_tools.training import data
from tilegrad_tools.training.images import Preparation

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
NUMBERS = [0, 1, 2, 3, 7, -1, -2, -9, 64, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
WORDS = [*map(str, NUMBERS), "1e-9", "1e18", "1e999", "nan", "true", "True", "null", "None"]
WORDS += ["[]", "{}", "()", "''", '"a"', "[[1]]"]
OPTIONS = b"""deviceIterations(2 * 4)
Training.gradientAccumulation(3)  # a comment
outputMode(poptorch.OutputMode.EveryN, output_return_period=2)
setExecutionStrategy(ShardedExecution(Stage("a", "b").ipu(1), Phase("c").stage(0)))
setAvailableMemoryProportion({"IPU0": 0.25})
Precision.setPartialsType(torch.float16)
TensorLocations.setWeightLocation(TensorLocationSettings().useOnChipStorage(False))
_Popart.set("autoRecomputation", 3)
"""
JSON = b"""{"deviceIterations": 2, "_Popart.set": ["a", 1], "outputMode": "OutputMode.Sum",
"Training.gradientAccumulation": [3], "setAvailableMemoryProportion": {"IPU0": 0.25}}"""
GRAPH = """g (float[N,1,4,4] x) => (float[N,3] y) {
    c = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (x, filters)
    n = BatchNormalization <epsilon = 0.1> (c, two, two, two, two)
    m = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (n)
    z = Resize <mode = "linear"> (m, "", scales)
    s = Slice(z, zero, end, last)
    t = Transpose <perm = [0, 2, 3, 1]> (s)
    k = Constant <value = int64[2] {-1, 8}> ()
    r = Reshape(t, k)
    h = local.Layer <factor = 2.0> (r, w)
    l = Loop <body = turn (int64 i, bool go, float u) => (bool on, float v) {
        on = Identity(go)  v = Softmax <axis = 1> (u) }> (turns, yes, h)
    y = If <then_branch = a () => (float p) { p = Cast <to = 1> (l) },
            else_branch = b () => (float q) { q = Neg(l) }> (yes)
}
<domain: "local", opset_import: ["": 17]>
Layer <factor> (x, w) => (y) { y = Gemm <alpha: float = @factor> (x, w) }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mutated(good, chance):
    data = bytearray(good)
    for _ in range(chance.randint(1, 3)):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        length, tokens = chance.randint(1, 8), list(re.finditer(rb'"\w*"|[\w.]+', bytes(data)))
        match chance.randrange(8):
            case 0 | 1:
                data[at : at + 1] = chance.randbytes(1)
            case 2:
                del data[at : at + chance.choice([length, len(data)])]
            case 3:
                data[at:at] = data[other : other + length]
            case _ if tokens:
                word = chance.choice([chance.choice(WORDS).encode(), chance.choice(tokens)[0]])
                data[slice(*chance.choice(tokens).span())] = word
    return bytes(data)


def with_a_mutated_member(good, chance):
    """The archive's checksums would otherwise stop nearly every change."""
    if chance.random() < 0.3:
        return mutated(good, chance)
    with (
        zipfile.ZipFile(io.BytesIO(good)) as old,
        zipfile.ZipFile(data := io.BytesIO(), "w") as new,
    ):
        chosen = chance.choice(old.namelist())
        for name in old.namelist():
            new.writestr(
                name, mutated(old.read(name), chance) if name == chosen else old.read(name)
            )
    return data.getvalue()


def with_a_mutated_header(good, chance):
    end = 8 + int.from_bytes(good[:8], "little")
    entries = json.loads(good[8:end])
    entry = entries[chance.choice(sorted(entries))]
    if (way := chance.randrange(3)) == 0:  # valid JSON, which may get past safetensors' checks
        entry[chance.choice(sorted(entry))] = chance.choice(["I32", "U64", "1", "", [], [1], [4]])
    header = json.dumps(entries, sort_keys=True).encode()  # safetensors' own order varies
    if way == 1:
        return len(header).to_bytes(8, "little") + header + mutated(good[end:], chance)
    header = mutated(header, chance) if way else header
    return len(header).to_bytes(8, "little") + header + good[end:]


def with_mutated_fields(good, chance):
    if chance.random() < 0.2:
        return mutated(good, chance)
    parts = list(parts_of(model := onnx.ModelProto.FromString(good)))
    fields = [(part, field, value) for part in parts for field, value in part.ListFields()]
    names = [value for *_, value in fields if isinstance(value, str)]
    operators = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
    for part, field, value in chance.sample(fields, chance.randint(1, 2)):
        is_list = hasattr(value, "append")
        if field.message_type or chance.random() < 0.15:
            value.pop() if is_list else part.ClearField(field.name)
            continue
        new = chance.choice(NUMBERS)
        if field.type == field.TYPE_STRING:
            new = chance.choice(operators if field.name == "op_type" else [*names, ""])
        elif field.type == field.TYPE_BYTES:
            new = new.to_bytes(8, "little", signed=True) + value[8:]
        with contextlib.suppress(ValueError):  # too large for the field
            value.__setitem__(chance.randrange(len(value)), new) if is_list else setattr(
                part, field.name, new
            )
    return model.SerializeToString()


def fuzz(good, mutate, read, rounds=ROUNDS):
    def run():
        warnings.simplefilter("ignore")
        refused, crashes = 0, {}
        for seed in range(rounds):
            Path("file").write_bytes(mutate(good, random.Random(seed)))
            try:
                refused += bool(complaint(read))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1][:2]
                crashes.setdefault(place, f"Seed {seed}: {traceback.format_exc(-5)}")
        return refused, "\n".join(crashes.values())

    Path("file").write_bytes(good)
    read()
    outcome = confined(run, 30 + rounds // 10)
    assert isinstance(outcome, tuple), f"{Path('file').resolve()} ended it by {outcome!r}"
    refused, crashes = outcome
    assert not crashes, crashes
    assert 0 < refused < rounds


def test_options_files():
    fuzz(OPTIONS, mutated, lambda: Options().loadFromFile("file"))


def test_options_in_json():
    fuzz(JSON, mutated, lambda: Options().from_json(Path("file").read_text("latin-1")))


def test_targets():
    fuzz(
        b'base = "bow"  # faster\nname = "a"\ntiles = 8\nclock_hz = 1e9\n',
        mutated,
        lambda: Target.load("file"),
    )


def test_targets_with_extreme_figures():
    def extreme(_, chance):
        names = chance.sample([field.name for field in dataclasses.fields(Target)], 2)
        values = ["0", "1", "3", "1e-9", "1e18", "65536", str(2**40)]
        return "".join(f"{name} = {chance.choice(values)}\n" for name in names).encode()

    def estimate():
        Target.load("file")
        found = tilegrad.estimate(model, x, x, options=Options().ipuTarget("file"), optimizer=sgd)
        assert found.cycles > 0 and found.seconds > 0 and found.peak_tile_bytes > 0, repr(found)
        json.dumps(found.to_dict(), allow_nan=False)

    model, x = linear(), eager.ones(4, 2)
    sgd = eager.optim.SGD(model.parameters(), 0.1)
    fuzz(b"tiles = 8", extreme, estimate, ROUNDS // 10)


def linear():
    return SquaredError(model_of("g (float[N,2] x) => (float y) { y = Gemm(x, w) }", w=(2, 2)))


def test_checkpoints():
    def load():
        before = arrays(model)["net.w"].tobytes(), optimizer.param_groups[0]["lr"]
        try:
            step.loadCheckpoint("file")
        except tilegrad.Error:
            assert before == (arrays(model)["net.w"].tobytes(), optimizer.param_groups[0]["lr"])
            raise
        model.net.w.detach().zero_()

    optimizer = eager.optim.Adam((model := linear()).parameters())
    (step := tilegrad.trainingModel(model, optimizer=optimizer)).saveCheckpoint("file")
    fuzz(Path("file").read_bytes(), with_a_mutated_header, load)


def test_saved_executables():
    (step := tilegrad.trainingModel(linear())).compileAndExport(
        "file", eager.ones(1, 2), eager.ones(1, 2), export_model=False
    )
    fuzz(Path("file").read_bytes(), with_a_mutated_member, lambda: step.loadExecutable("file"))


def test_data_files():
    np.savez_compressed(good := io.BytesIO(), x=normal(3, 2), y=np.arange(3))
    inputs = {"x": Value((3, 2), np.dtype(np.float32))}
    fuzz(
        good.getvalue(),
        with_a_mutated_member,
        lambda: data.read(Path("file"), inputs, (), None, Preparation()),
    )


def test_onnx_files():
    def use():
        survey(Path("file"))
        module = eager.nn.OnnxModule("file")
        module.save("saved")
        tilegrad.differentiate("file", "y", "w")
        if len(module.input_names) == 1:
            module(eager.ones(2, 1, 4, 4))

    floats = {"two": np.ones(2, np.float32), "scales": np.float32([1, 1, 1, 2])}
    whole = {"zero": [0], "end": [2], "last": [3], "turns": 2, "yes": True}
    model = model_of(GRAPH, 17, ', "local": 1', filters=(2, 1, 3, 3), w=(8, 3), **floats, **whole)
    fuzz(model.SerializeToString(), with_mutated_fields, use, ROUNDS // 2)
