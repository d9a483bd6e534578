"""`tilegrad train`, `tilegrad ops` and `tilegrad estimate`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.runtime.interchange.onnx_models import arrays, assert_same, model_of, normal, run
from tilegrad.eager.nn import OnnxModule
from tilegrad_tools.main import main

MLP = """g (float[%s,4] x) => (float[%s,2] y) {
    p = Gemm(x, "first.weight", "first.bias")  h = Tanh(p)  z = Gemm(h, last)  y = %s(z) }"""


def write_model(path="m.onnx", batch="N", end="Identity"):
    tensors = {"first.weight": (4, 8), "first.bias": (8,), "last": (8, 2)}
    onnx.save(model_of(MLP % (batch, batch, end), **tensors), path)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model()
    x = normal(200, 4).astype(np.float64)
    np.savez("data.npz", x=x, labels=(x[:, 0] > x[:, 1]).astype(np.uint8))


@pytest.fixture
def result_of(capsys):
    def result(line, status=0):
        assert main([*line.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return result


@pytest.mark.parametrize(("batch", "end"), [("N", "Identity"), (16, "Softmax")])
def test_a_classifier_learns(batch, end, result_of):
    write_model(batch=batch, end=end)
    last = result_of("train m.onnx data.npz --lr 0.03 --freeze *.bias")["epochs"][-1]
    assert last["epoch"] == 10 and last["loss"] < 0.15 and last["validation_accuracy"] >= 0.9
    x = normal(16, 4, seed=5)
    assert (run("m.trained.onnx", x=x)["y"].argmax(1) == (x[:, 0] > x[:, 1])).mean() > 0.9
    before, after = (arrays(OnnxModule(path)) for path in ("m.onnx", "m.trained.onnx"))
    assert [name for name in before if (before[name] == after[name]).all()] == ["first.bias"]


@pytest.mark.parametrize(
    ("flags", "end", "loss"),
    [
        ("", "Identity", lambda y, t: (y - t) ** 2),
        ("--loss l1", "Identity", lambda y, t: abs(y - t)),
        ("--loss binary-cross-entropy", "Identity", lambda y, t: np.logaddexp(0, y) - y * t),
        ("--loss binary-cross-entropy", "Sigmoid", lambda y, t: -np.log(abs(1 - t - y))),
    ],
)
def test_the_loss_is_the_named_one(flags, end, loss, result_of):
    write_model(end=end)
    np.savez("other.npz", a=(x := normal(8, 4)), b=(t := np.float32(x[:, :2] > 0)), c=x)
    line = f"train m.onnx other.npz --input a --target b --epochs 1 --validation 0 {flags}"
    expected = loss(run("m.onnx", x=x)["y"], t).mean()
    assert result_of(line)["epochs"] == [{"epoch": 1, "loss": pytest.approx(expected, rel=1e-4)}]


def test_a_short_last_batch_is_a_step_of_its_own(result_of):
    np.savez("same.npz", x=normal(1, 4).repeat(6, 0), labels=np.ones(6, np.int64))
    weights = []
    for size in (3, 5):
        result_of(f"train m.onnx same.npz --validation 0 --optimizer sgd --batch-size {size}")
        weights.append(arrays(OnnxModule("m.trained.onnx")))
    assert_same(*weights, tolerance=1e-6)


def test_a_fixed_batch_of_one_trains_as_a_free_one(result_of):
    line = "train m.onnx data.npz --epochs 2 --batch-size 20"
    free = result_of(line)["epochs"][-1]
    write_model(batch=1)
    assert result_of(line)["epochs"][-1] == pytest.approx(free, rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd --momentum 0.9"])
def test_resuming_gives_the_uninterrupted_result(optimizer, result_of, capsys):
    line = f"train m.onnx data.npz --optimizer {optimizer}"
    whole = result_of(f"{line} --epochs 3 -o whole.onnx")
    assert main(f"{line} --epochs 1 --checkpoint state --resume".split()) == 0
    assert "epoch 1: loss" in capsys.readouterr().out
    rest = result_of(f"{line} --epochs 3 --checkpoint state --resume")
    assert rest["epochs"] == whole["epochs"][1:]
    assert_same(arrays(OnnxModule("m.trained.onnx")), arrays(OnnxModule("whole.onnx")))


def test_resuming_with_another_split_warns(capsys):
    line = "train m.onnx data.npz --epochs 1 --checkpoint state --resume --seed"
    for seed, warns in [(0, False), (0, False), (1, True)]:
        assert main([*line.split(), str(seed)]) == 0
        assert ("is from --seed 0" in capsys.readouterr().err) == warns


def test_labels_may_be_a_column(result_of):
    with np.load("data.npz") as data:
        np.savez("column.npz", x=data["x"], labels=data["labels"][:, None])
    flat, column = (result_of(f"train m.onnx {name}.npz --epochs 1") for name in ("data", "column"))
    assert column == flat


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    assert main(["train", "m.onnx", "data.npz", "--epochs", "1"]) == 0
    assert ("100%" in capsys.readouterr().out) == is_terminal


@pytest.mark.parametrize("name", ["train", "estimate", "ops"])
def test_help_explains_and_a_wrong_flag_gets_one_line(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "the .onnx file" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main([name, "m.onnx", "data.npz", "--speed"])
    (message,) = capsys.readouterr().err.splitlines()
    assert "--speed" in message


def test_ops_names_what_has_no_gradient(result_of, capsys):
    text = """g (float[N,2] x) => (float[N,2] y, int64[N,1] best) {
        a = Mul(x, before)  b = com.microsoft.Inverse(a)  y = Mul(b, after)  best = ArgMax(y) }"""
    onnx.save(model_of(text, domains=', "com.microsoft": 1', before=(2,), after=(2,)), "m.onnx")
    found = result_of("ops m.onnx")
    gradients = {row["name"]: row["gradient"] for row in found["operators"]}
    assert gradients == {"Mul": "yes", "ArgMax": "zero", "com.microsoft.Inverse": "no rule"}
    assert (list(found["trainable"]), list(found["cut_off"])) == (["after"], ["before"])
    assert main(["ops", "m.onnx"]) == 0
    assert "before: com.microsoft.Inverse node 'b'" in capsys.readouterr().out


def test_a_damaged_operator_name_is_an_error(capsys):
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes().replace(b"Identity", b"Id\xffntity"))
    assert main(["train", "m.onnx", "data.npz"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_report_names_layers_after_the_nodes(result_of):
    model = onnx.load("m.onnx")
    for node, name in zip(
        model.graph.node, ["/body/body.0/Gemm", "act", "/head/Gemm"], strict=False
    ):
        node.name = name
    onnx.save(model, "m.onnx")
    assert {"body.0", "act", "head"} <= result_of("estimate m.onnx")["cycles_by_layer"].keys()


def test_estimate_fails_when_the_model_does_not_fit(result_of):
    inference = result_of("estimate m.onnx --batch-size 64 --report report.html")
    training = result_of("estimate m.onnx --batch-size 64 --optimizer adam")
    assert inference["fits"] and training["cycles"] > inference["cycles"]
    assert "<html" in Path("report.html").read_text()
    text = "g (float[N,T] x) => (float[N,N] y) { p = Gemm <transB = 1> (x, x) y = Softmax(p) }"
    onnx.save(model_of(text), "large.onnx")
    assert not result_of("estimate large.onnx --target mk1 --batch-size 16384 --dim T=8", 1)["fits"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ops absent.onnx", "No such file"),
        ("ops data.npz", "not an ONNX model"),
        ("estimate m.onnx --dim T=3", "named 'T'"),
        ("estimate m.onnx --target mk9", "mk9"),
        ("estimate m.onnx --report absent/r.txt", "neither"),
        ("train m.onnx m.onnx", "not an .npz"),
        ("train m.onnx bad.npz", "No array 'x'"),
        ("train m.onnx bad.npz --input good", "which array is the target"),
        ("train m.onnx data.npz --target y", "No array 'y'"),
        ("train m.onnx bad.npz --input wide --target labels", "'wide' is float32[6,5]"),
        ("train m.onnx bad.npz --input good --target short", "has 5 samples"),
        ("train m.onnx bad.npz --input good --target wide", "cannot compare"),
        ("train m.onnx bad.npz --input good --target words", "must hold numbers"),
        ("train m.onnx bad.npz --input good --target labels", "label is out of range"),
        ("train m.onnx bad.npz --input good --target nan", "has nan in row 0"),
        ("train m.onnx bad.npz --input held --target zeros", "'held' of bad.npz has nan in row 3"),
        ("train m.onnx bad.npz --input good --target zeros --epochs 1 --lr 1e39", "overflowed"),
        ("train m.onnx bad.npz --input huge --target zeros", "do not fit the input"),
        ("train m.onnx bad.npz --input good --target labels --loss binary-cross-entropy", "0 to 1"),
        ("train one.onnx data.npz --loss cross-entropy", "Use --loss binary-cross-entropy"),
        ("train m.onnx data.npz -o ./data.npz", "destroy the data"),
        ("train m.onnx data.npz -o out --checkpoint out", "different names"),
        ("train m.onnx pickled.npz", "plain arrays"),
        ("train m.onnx data.npz --freeze head.*", "matches no weight"),
        ("train m.onnx data.npz --freeze *", "No weight is left"),
        ("train m.onnx data.npz --prediction z", "No output 'z'"),
        ("train m.onnx data.npz -o absent/m.onnx", "Cannot write"),
        ("train m.onnx data.npz --checkpoint bad.npz", "--resume"),
        ("train m.onnx data.npz --checkpoint bad.npz --resume", "no safetensors"),
    ],
)
def test_a_mistake_gets_one_line(line, cause, capsys):
    good = normal(6, 4)
    odd = {"words": ["a"] * 6, "nan": good[:, :2] * np.nan, "short": np.arange(5)}
    odd |= {"zeros": np.zeros(6, int), "huge": np.float64(good) * 1e300, "held": good.copy()}
    odd["held"][np.random.default_rng(0).permutation(6)[0]] = np.nan
    onnx.save(model_of("g (float[N,4] x) => (float y) { y = Gemm(x, w) }", w=(4, 1)), "one.onnx")
    np.savez("bad.npz", good=good, wide=normal(6, 5), labels=np.arange(6), **odd)
    np.savez("pickled.npz", x=np.array([None]), y=[0])
    assert main(line.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and ".py" not in message and not Path("m.trained.onnx").exists()
