"""What `tilegrad train` makes of outputs, labels and data files. numpy is the judge."""

import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from tests.runtime.interchange.onnx_models import arrays, assert_same, model_of, normal, run
from tilegrad.eager.nn import OnnxModule
from tilegrad_tools.main import main

X, W = normal(24, 4).round(3), normal(4, 3, seed=2) * 2
LABELS, NAMES = np.arange(24) % 3, np.array(["ash", "elm", "oak"])
SCORES = (X @ W).astype(float)
CROSS_ENTROPY = (np.log(np.exp(SCORES).sum(1)) - SCORES[range(24), LABELS]).mean()


def write(ending="y = Identity(s)", w=W, batch="N", **tensors):
    text = f"g (float[{batch},4] x) => (float[{batch},C] y) {{ s = MatMul(x, w) {ending} }}"
    onnx.save(model_of(text, w=w, one=np.float32([1]), axes=[1], **tensors), "m.onnx")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write()


@pytest.fixture
def train(capsys):
    def result(line, **data):
        np.savez("data.npz", **data) if data else None
        status = main(["train", "m.onnx", *line.split(), "--json"])
        out, errors = capsys.readouterr()
        return errors if status else json.loads(out)

    return result


@pytest.fixture
def scores(train):
    """Before training, on all samples."""

    def before(name, flags="", **data):
        found = train(f"{name} --validation {name} --epochs 1 {flags}", **data)
        assert isinstance(found, dict), found
        return found["before"]["validation_loss"], found["before"].get("validation_accuracy")

    return before


EXPECTED = pytest.approx((CROSS_ENTROPY, (SCORES.argmax(1) == LABELS).mean()), rel=1e-4)


@pytest.mark.parametrize(
    "ending",
    [
        "y = LogSoftmax(s)",
        "p = Softmax(s)  y = Flatten(p)",
        "p = LogSoftmax(s)  y = Exp(p)",
        "e = Exp(s)  t = ReduceSum(e, axes)  y = Div(e, t)",
    ],
)
def test_a_softmax_is_applied_once(ending, scores):
    write(ending)
    assert scores("data.npz", x=X, t=LABELS) == EXPECTED


@pytest.mark.parametrize(
    ("ending", "labels"),
    [
        ("y = Identity(s)", np.float32([0, 1])),
        ("p = Sigmoid(s)  y = Identity(p)", np.array(["no", "yes"])),
        ("n = Neg(s)  e = Exp(n)  t = Add(e, one)  y = Div(one, t)", np.array([False, True])),
        ("p = Sigmoid(s)  q = Sub(one, p)  y = Concat <axis = 1> (q, p)", np.arange(2)),
    ],
)
def test_a_sigmoid_is_applied_once(ending, labels, scores):
    write(ending, W[:, :1])
    s, t = SCORES[:, 0], LABELS % 2
    expected = (np.logaddexp(0, s) - s * t).mean(), ((s > 0) == t).mean()
    assert scores("data.npz", x=X, t=labels[t]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("last", ["Flatten(p)", "DequantizeLinear(q, step)"])
def test_a_saturated_softmax_keeps_its_loss(last, scores):
    write(
        f"p = Softmax(s)  q = QuantizeLinear(p, step)  y = {last}",
        W * 100,
        step=np.float32(1 / 255),
    )
    expected = (SCORES.max(1) - SCORES[range(24), LABELS]).mean() * 100
    assert scores("data.npz", x=X, t=LABELS)[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("labels", [NAMES, NAMES.astype("S"), np.arange(3.0), np.eye(3)], ids=str)
def test_labels_have_any_form(labels, scores):
    assert scores("data.npz", x=X, t=labels[LABELS]) == EXPECTED


def test_a_trained_file_remembers_the_names_of_its_classes(train):
    train("data.npz --epochs 1 -o m.onnx", x=X, t=NAMES[LABELS])
    assert "'fir' in row 0, which is none of" in train("data.npz", x=X, t=["fir"] * 24)
    assert train("data.npz --epochs 1", x=X, t=["oak"] * 24)["plan"]["classes"] == list(NAMES)


def test_fewer_names_than_classes_take_those_that_the_model_gives_them(train):
    rows = SCORES.argmax(1) != 1
    found = train("data.npz --epochs 1", x=X[rows], t=NAMES[SCORES.argmax(1)][rows])
    assert found["plan"]["classes"] == ["ash", "(class 1)", "oak"]


def table(mark=",", header="a,b,c,d,label", point="."):
    rows = [
        [*(str(v).replace(".", point) for v in x), t] for x, t in zip(X, NAMES[LABELS], strict=True)
    ]
    return "\n".join(map(mark.join, [header.split(","), *rows])) + "\n"


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (table().encode(), ""),
        (table(";", point=",").replace("\n", "\r\n").encode("utf-8-sig"), ""),
        (("Trees\n\n" + table("\t")).encode("utf-16"), "--target LABEL"),
        (table(header="").encode(), "--target 5"),
    ],
    ids=["plain", "semicolons", "titled", "no header"],
)
def test_a_csv_file_is_read_as_people_save_it(content, flags, scores):
    Path("data.csv").write_bytes(content)
    assert scores("data.csv", flags) == EXPECTED


def test_parquet_and_npy_files_are_read(scores):
    parquet.write_table(pyarrow.table({"x": X.tolist(), "kind": NAMES[LABELS]}), "lists.parquet")
    parquet.write_table(
        pyarrow.table({"y": LABELS, **dict(zip("abcd", X.T, strict=True))}), "flat.parquet"
    )
    Path("arrays").mkdir()
    np.save("arrays/x.npy", X)
    np.save("arrays/labels.npy", LABELS)
    for name in ("lists.parquet", "flat.parquet", "arrays"):
        assert scores(name) == EXPECTED


def test_a_folder_of_images_is_read_by_class(scores):
    text = """g (float[N,3,2,2] x) => (float[N,3] y) {
        m = ReduceMean <axes = [2, 3], keepdims = 0> (x)  y = MatMul(m, w) }"""
    onnx.save(model_of(text, w=np.eye(3, dtype=np.float32)), "m.onnx")
    for folder, colour in zip("abc", ["red", "lime", "blue"], strict=True):
        Path("images", folder).mkdir(parents=True)
        Image.new("RGBA", (5, 7), colour).save(f"images/{folder}/1.PNG")
        Path(f"images/{folder}/._1.png").write_bytes(b"another system's notes")
    expected = np.log(np.exp([1, -1, -1]).sum()) - 1
    assert scores("images", "--mean 0.5 --std 0.5") == pytest.approx((expected, 1))


def test_a_bad_value_is_named(train):
    assert "'t' of data.npz has 3 in row 2" in train("data.npz", x=X, t=LABELS + 1)
    assert "has 0.5 in row 1" in train("data.npz", x=X, t=LABELS / 2)
    for cell, cause in [("", "missing value"), ("1 kg", "no plain number")]:
        Path("data.csv").write_text(table().replace(str(X[2, 1]), cell))
        message = train("data.csv")
        assert f"Line 4 has '{cell}' in the column 'b'" in message and cause in message


def test_a_fixed_batch_trains_on_every_sample_as_a_free_one_does(train):
    labels, trained = np.where(np.arange(24) % 5, LABELS, -100), []
    for batch in ("N", 2):
        write(batch=batch)
        train("data.npz --batch-size 10 --optimizer sgd --lr 1 --epochs 1", x=X, t=labels)
        trained.append(arrays(OnnxModule("m.trained.onnx")))
    assert_same(*trained, 1e-5)


def test_the_best_epoch_is_kept_across_a_resumption(train):
    np.savez("other.npz", x=X, t=(LABELS + 1) % 3)  # it gets worse as the model learns
    line = "data.npz --validation other.npz --lr 0.1"
    write(w=W * 0)
    first = train(f"{line} --epochs 1 -o first.onnx --checkpoint state", x=X, t=LABELS)
    later = train(f"{line} --epochs 3 --checkpoint state --resume")
    assert later["epochs"][-1]["validation_loss"] > first["epochs"][0]["validation_loss"]
    assert later["best_epoch"] == 1
    assert_same(arrays(OnnxModule("m.trained.onnx")), arrays(OnnxModule("first.onnx")))


@pytest.mark.parametrize(("flags", "read"), [("", "'z'"), ("--prediction s", "'s'")])
def test_a_head_reads_scores_or_any_inner_value(flags, read, train):
    write("z = Tanh(s)  y = Softmax(z)")
    found = train(f"data.npz --head 2 --epochs 1 {flags}", x=X, t=LABELS % 2)
    assert found["plan"]["head_on"] == read and run("m.trained.onnx", x=X)["logits"].shape == (
        24,
        2,
    )


def test_a_head_pools_under_the_mask(train):
    text = (
        "g (int64[N,T] ids, int64[N,T] attention_mask) => (float[N,T,D] y) { y = Gather(w, ids) }"
    )
    onnx.save(model_of(text, w=X), "m.onnx")
    ids, mask = np.arange(48).reshape(12, 4) % 24, np.tri(12, 4, dtype=np.int64)
    found = train("data.npz --head 3 --only head", ids=ids, attention_mask=mask, t=LABELS[:12])
    assert list(found["plan"]["trained"]) == ["head.weight", "head.bias"]
    head = arrays(OnnxModule("m.trained.onnx"))
    pooled = (X[ids] * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    served = run("m.trained.onnx", ids=ids, attention_mask=mask)["logits"]
    np.testing.assert_allclose(
        served, pooled @ head["head.weight"].T + head["head.bias"], atol=1e-5
    )
