"""Fine-tunes ONNX files of the Hub and other exporters. `make test-models` runs this file."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilegrad
from tilegrad import eager
from tilegrad.eager import nn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOPICS = "the train,your sister,this soup,our garden,the meeting,my laptop,that film,the river"
STATES = ("late", "ready", "cold", "famous")


def sentences(by_word_order):
    """The embedding knows the words, but must be trained to tell a question by their order."""
    pairs = [(topic, state) for topic in TOPICS.split(",") for state in STATES]
    texts = [text for t, s in pairs for text in (f"is {t} {s}", f"{t} is {s}")]
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding(length=8)
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {key: np.array([getattr(row, field) for row in rows]) for key, field in fields.items()}
    return inputs, np.arange(len(texts)) // (1 if by_word_order else 4) % 2


class Classifier(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.encoder, self.head = nn.OnnxModule(path), nn.Linear(384, 2)

    def forward(self, labels, **inputs):
        logits = self.head(self.encoder(**inputs)[:, 0])
        return logits, nn.functional.cross_entropy(logits, labels)


def fine_tune(name, rate, steps, saved):
    eager.manual_seed(0)
    path = hf_hub_download(REPOSITORY, f"onnx/{name}.onnx")
    inputs, labels = sentences(by_word_order=name == "model")  # a quantised encoder stays frozen
    model = Classifier(path)

    def batch(rows):
        return {k: eager.tensor(x[rows]) for k, x in {**inputs, "labels": labels}.items()}

    def encoded():
        return tilegrad.inferenceModel(model.encoder)(
            **{k: eager.tensor(x) for k, x in inputs.items()}
        )

    before = served(path, **inputs)[0]
    if name == "model":
        np.testing.assert_allclose(encoded().numpy(), before, atol=1e-4)
    else:  # where rounding goes the other way once, all that follows differs a little
        assert np.corrcoef(encoded().numpy().ravel(), before.ravel())[0, 1] > 0.98
    step = tilegrad.trainingModel(model, optimizer=eager.optim.AdamW(model.parameters(), rate))
    for i in range(steps):
        step(**batch(slice(i % 3 * 16, i % 3 * 16 + 16)))
    with eager.no_grad():  # two topics that training has not seen
        accuracy = (model(**batch(slice(48, None)))[0].argmax(1).numpy() == labels[48:]).mean()
    print(f"{name}: {accuracy:.0%} on held-out sentences")
    assert accuracy > 0.9
    model.encoder.save(saved)
    assert np.abs(served(saved, **inputs)[0] - before).max() > 0.1
    if name == "model":
        np.testing.assert_allclose(encoded().numpy(), served(saved, **inputs)[0], atol=1e-4)
    assert "torch" not in sys.modules


@pytest.mark.parametrize("case", [("model", 1e-4, 15), ("model_quantized", 1e-2, 30)], ids=str)
def test_minilm_fine_tunes_without_pytorch(case, tmp_path):
    subprocess.run([sys.executable, __file__, *map(str, case), tmp_path / "m.onnx"], check=True)


def command(*arguments):
    """`tilegrad train`, which must not import PyTorch."""
    code = "import sys, tilegrad_tools.main as m; sys.exit(m.main() or 'torch' in sys.modules)"
    line = [sys.executable, "-c", code, "train", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def served(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def check_accuracy(name, before, after, least):
    print(f"{name}: {np.mean(before):.1%} before, {np.mean(after):.1%} after, on held-out samples")
    assert np.mean(before) < least <= np.mean(after)


@pytest.fixture
def digits():
    """Images and labels to train on, and others that the command never sees."""
    from sklearn.datasets import load_digits

    x, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, labels = np.float32(x[order]), labels[order]
    return x[360:], labels[360:], x[:360], labels[:360]


def test_a_file_of_the_dynamo_exporter_trains_on_a_folder_of_images(digits, tmp_path):
    import torch
    from PIL import Image

    class Net(torch.nn.Module):
        def __init__(self, layers=torch.nn):
            super().__init__()
            self.stem = layers.Sequential(layers.Conv2d(1, 32, 3, 2, 1), layers.BatchNorm2d(32))
            self.encoder = layers.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True)
            self.last = layers.Linear(512, 10)

        def forward(self, x):
            features = self.stem((x - torch.tensor([0.3])) / 0.4).flatten(2).transpose(1, 2)
            return self.last(self.encoder(features).flatten(1)).softmax(1)

    x, labels, unseen, answers = digits
    for i, label in enumerate(labels):
        (folder := tmp_path / "images" / f"digit {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(x[i].reshape(8, 8) * 15)).save(folder / f"{i}.png")
    torch.manual_seed(0)
    path, unseen = tmp_path / "m.onnx", unseen.reshape(-1, 1, 8, 8) * 15 / 255
    torch.onnx.export(Net().eval(), (torch.ones(2, 1, 8, 8),), path, dynamic_shapes=[{0: "N"}])
    result = command(
        path,
        tmp_path / "images",
        "--freeze",
        "encoder.linear*",
        "--lr",
        3e-3,
        "--checkpoint",
        tmp_path / "state",
    )
    assert sorted(result["plan"]["frozen"].values()) == [32, 64, 2048, 2048]
    hits = (served(file, x=unseen)[0].argmax(1) == answers for file in (path, result["output"]))
    check_accuracy("dynamo", *hits, 0.95)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["logistic regression", "perceptron", "two classes"])
def test_a_file_of_skl2onnx_trains_on_a_table(kind, digits, tmp_path):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, labels, unseen, answers = digits
    names = np.array(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    )
    names = np.array(["even", "odd"] * 5) if kind == "two classes" else names
    model = MLPClassifier(random_state=0) if kind == "perceptron" else LogisticRegression()
    few = make_pipeline(StandardScaler(), model).fit(x[:50], names[labels[:50]])
    onnx.save(to_onnx(few, x[:1]), path := tmp_path / "m.onnx")
    header = ",".join([*(f"pixel {i}" for i in range(64)), "label"])
    table = np.column_stack([x, names[labels]])
    np.savetxt(data := tmp_path / "digits.csv", table, "%s", ",", header=header, comments="")
    result = command(path, data, "--lr", 0.01)
    hits = (served(file, X=unseen)[0] == names[answers] for file in (path, result["output"]))
    check_accuracy(kind, *hits, 0.88 if kind == "two classes" else 0.94)


@pytest.mark.parametrize("is_fused", [False, True])
def test_minilm_gets_a_head_and_keeps_its_frozen_layers(is_fused, tmp_path):
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    if is_fused:
        from onnxruntime.transformers.optimizer import optimize_model

        optimized = optimize_model(path, "bert", 12, 384)
        assert optimized.get_fused_operator_statistics()["SkipLayerNormalization"]
        optimized.save_model_to_file(path := str(tmp_path / "fused.onnx"))
    inputs, labels = sentences(by_word_order=True)
    np.savez(data := tmp_path / "data.npz", **{k: x[:48] for k, x in inputs.items()}, t=labels[:48])
    flags = (
        "--head",
        2,
        "--lr",
        1e-4,
        "--batch-size",
        8,
        "--epochs",
        5,
        "--freeze",
        "encoder.layer.[0-2].*",
    )
    result = command(path, data, *flags, "-o", tmp_path / "trained.onnx")
    before, after = (
        {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(file).graph.initializer}
        for file in (path, result["output"])
    )
    matrices = {name: x for name, x in before.items() if x.ndim == 2 and x.dtype == np.float32}
    same = sum(x.size for name, x in matrices.items() if (x == after[name]).all())
    assert same == 3 * (4 * 384 * 384 + 2 * 384 * 1536)
    types = {x.name: x.type[7:-1] for x in onnxruntime.InferenceSession(path).get_inputs()}
    unseen = {name: x[48:].astype(types[name]) for name, x in inputs.items()}
    start = command(path, data, *flags, "--lr", 0, "--epochs", 1, "-o", tmp_path / "start.onnx")
    hits = (served(x["output"], **unseen)[0].argmax(1) == labels[48:] for x in (start, result))
    check_accuracy("MiniLM", *hits, 0.9)


def test_the_manuals_recipe_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    exec(code := page.split("```py\n")[1].split("```")[0], {})
    assert code.splitlines()[-1] == f"# {capsys.readouterr().out.strip()}"


if __name__ == "__main__":
    fine_tune(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
