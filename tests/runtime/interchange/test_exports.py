"""`exportOnnx` and `exportTrainingGraph`, judged by stock onnxruntime and the host model."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file, save_file
from torch import nn

import tilegrad
from tests.models.architectures import SMALL, text
from tests.runtime.interchange.onnx_models import (
    SquaredError,
    arrays,
    assert_same,
    check_standard,
    model_of,
    normal,
    run,
    session_of,
)
from tests.runtime.interchange.trainers import batch, continued, losses, trainer
from tilegrad import eager
from tilegrad.storage import onnx_models as writing


def names(items):
    return [item.name for item in items]


def test_the_trained_model_is_in_eval_mode_and_training_goes_on(tmp_path):
    (step, _), (twin, _), path = trainer(), trainer(), tmp_path / "m.onnx"
    step.model.spare.eval()
    assert losses(step, range(3)) == losses(twin, range(3))
    step.exportOnnx(path)
    assert step.model.norm.training and not step.model.spare.training
    check_standard(model := onnx.load(path))
    assert (names(model.graph.input), len(model.graph.output)) == (["images"], 1)
    assert {"conv.weight", "head.bias"} <= set(names(model.graph.initializer))
    assert "MaxPool" in {node.op_type for node in model.graph.node}
    for size in (1, 6, 9):
        (served,) = run(path, images=batch(9, size)[0].numpy()).values()
        np.testing.assert_allclose(
            served, twin.model.eval()(*batch(9, size))[0].detach(), atol=1e-5
        )
    twin.model.train()
    assert losses(step, range(3)) == losses(twin, range(3))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
        self.memory, self.head.weight = nn.LSTM(8, 8, batch_first=True), self.embedding.weight

    def forward(self, tokens, labels=None):
        states = self.memory(self.layer(self.embedding(tokens)))[0]
        logits = self.head(states[torch.arange(len(tokens)), tokens.argmax(1)])
        return {"logits": logits} | ({} if labels is None else {"loss": F.nll_loss(logits, labels)})


def test_tied_weights_are_stored_once(tmp_path):
    model, tokens = Language(), torch.randint(11, (3, 5))
    step = tilegrad.trainingModel(model)
    step(tokens, labels=tokens[:, 0])
    step.exportOnnx(path := tmp_path / "m.onnx", tokens=tokens[:1])
    check_standard(saved := onnx.load(path))
    assert [x.name for x in saved.graph.initializer if 11 in x.dims] == ["embedding.weight"]
    (served,) = run(path, tokens=tokens.numpy()).values()
    np.testing.assert_allclose(served, model.eval()(tokens)["logits"].detach(), atol=1e-5)


class Function(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.w = body, nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.body(x, self.w)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: (x @ x.T).flatten() * w,
        lambda x, w: (x - x.mean(0)) / len(x) + x.numel(),
        lambda x, w: x.sum(1, keepdim=True).squeeze() + torch.arange(len(x)) * w,
        lambda x, w: x.sum(1).squeeze() * w,
        lambda x, w: x[1:] * len(x) ** 0.5,
        lambda x, w: x[x > 0] * (x < 0).sum().item(),
    ],
)
def test_every_dimension_is_free(body, tmp_path):
    model = Function(body)
    tilegrad.inferenceModel(model).exportOnnx(tmp_path / "m.onnx", torch.randn(2, 2))
    for shape in ((2, 2), (7, 3), (1, 2), (300, 1)):
        served = run(tmp_path / "m.onnx", x=(x := normal(*shape)))["output"]
        np.testing.assert_allclose(served, model(torch.tensor(x)).detach(), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("body", "served", "refused"),
    [
        (lambda x, w: x * (2 if len(x) > 300 else 1), (1, 300), (301, 512)),
        (lambda x, w: x * (2 if len(x) % 2 else 3), (2, 6), (1, 5)),
        (lambda x, w: x * (2 if len(x) == 1 else 3), (2, 9), (1,)),
        (lambda x, w: x.clamp(max=1e6) if len(x) == 1 else x * 1, (2, 9), (1,)),
        (lambda x, w: x.squeeze().softmax(0), (2, 9), (1,)),
        (lambda x, w: x.mean() if len(x) else w * 1, (1, 9), (0,)),
        (lambda x, w: x.view(-1, 8) * w, (8,), (3,)),
    ],
)
def test_a_guard_on_a_size_is_a_check_in_the_graph(body, served, refused, tmp_path):
    model, path = Function(body), tmp_path / "m.onnx"
    tilegrad.inferenceModel(model).exportOnnx(path, torch.zeros(4, 2))
    check_standard(path)
    for size in served:
        expected = model(torch.tensor(x := normal(size, 2))).detach()
        np.testing.assert_allclose(run(path, x=x)["output"], expected, 1e-5)
    for size in refused:
        with pytest.raises(Exception, match=r"this graph needs .*batch"):
            run(path, x=normal(size, 2))


def shapes(path):
    session = session_of(path)
    return {x.name: x.shape for x in (*session.get_inputs(), *session.get_outputs())}


def test_the_caller_can_name_and_fix_dimensions(tmp_path):
    step, path = tilegrad.inferenceModel(Language()), tmp_path / "m.onnx"
    tokens = torch.randint(11, (1, 5))
    for axes, wanted in [
        (None, ["batch", "tokens_1"]),
        ({"tokens": {0: "rows", -1: "sequence length"}}, ["rows", "sequence length"]),
        ({"tokens": [1]}, [1, "tokens_1"]),
        ({}, [1, 5]),
    ]:
        step.exportOnnx(path, tokens, dynamic_axes=axes)
        assert shapes(path) == {"tokens": wanted, "output.logits": [wanted[0], 11]}


@pytest.mark.parametrize(
    ("axes", "complaint"),
    [
        ({"y": [0]}, "the inputs are x"),
        ({"x": [2]}, "no axis 2"),
        ({"x": {0: "n", 1: "n"}}, "different sizes for n"),
        ({"x": {1: "width"}}, r"(?s)width cannot be free.*x @ torch.ones"),
    ],
)
def test_dimensions_that_cannot_be_as_asked_are_an_error(axes, complaint, tmp_path):
    step = tilegrad.inferenceModel(Function(lambda x, w: x @ torch.ones(3)))
    with pytest.raises(tilegrad.Error, match=complaint):
        step.exportOnnx(tmp_path / "m.onnx", torch.ones(2, 3), dynamic_axes=axes)


def test_a_branch_on_a_value_cannot_be_exported(tmp_path):
    step = tilegrad.inferenceModel(Function(lambda x, w: x * w if x.sum() > 0 else x))
    with pytest.raises(tilegrad.Error, match=r"(?s)an export.*x.sum\(\) > 0"):
        step.exportOnnx(tmp_path / "m.onnx", torch.ones(2, 3))


@pytest.mark.parametrize("name", ["distilbert", "llama"])
def test_a_fine_tuned_transformer_serves_any_batch_and_length(name, tmp_path):
    model, make_batch = SMALL[name][0](), SMALL[name][1]
    model.config.use_cache = False
    step = tilegrad.trainingModel(model)
    step(**make_batch())
    step.exportOnnx(path := tmp_path / "m.onnx")
    assert list(shapes(path)) == ["input_ids", "attention_mask", "output.logits"]
    for rows, length in ((1, 1), (1, 30), (5, 1), (3, 11)):
        given = text(50, rows=rows, length=length)
        given = {"input_ids": given["input_ids"], "attention_mask": given["attention_mask"]}
        given["attention_mask"][:, 0] = 1
        (served,) = run(path, **{k: x.numpy() for k, x in given.items()}).values()
        np.testing.assert_allclose(served, model.eval()(**given).logits.detach(), atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: x * torch.ones(4, 2),
        lambda x, w: torch.stack([row * w for row in x]),
        lambda x, w: x * {4: 2}[len(x)],
        lambda x, w: x * (2 if len(x) == 4 else 3),
    ],
)
def test_a_model_that_depends_on_its_batch_size_is_fixed_and_says_so(body, tmp_path):
    model, x, path = Function(body), torch.randn(4, 2), tmp_path / "m.onnx"
    with pytest.warns(UserWarning, match="has a fixed batch size"):
        tilegrad.inferenceModel(model).exportOnnx(path, x)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4
    np.testing.assert_allclose(run(path, x=x.numpy())["output"], model(x).detach(), 1e-6)


def test_a_model_that_is_random_in_eval_mode_stays_so(tmp_path):
    noisy = tilegrad.inferenceModel(Function(lambda x, w: torch.randn_like(x)))
    noisy.exportOnnx(path := tmp_path / "m.onnx", torch.ones(500))
    check_standard(path)
    session = session_of(path)
    first, second = (session.run(None, {"x": normal(500)})[0] for _ in range(2))
    assert 0.8 < first.std() < 1.2 and abs(np.corrcoef(first, second)[0, 1]) < 0.3


def test_what_cannot_be_exported_is_an_error_and_writes_nothing(tmp_path):
    path = tmp_path / "m.onnx"
    step = tilegrad.trainingModel(Function(lambda x, w: (x * w).sum()))
    with pytest.raises(tilegrad.Error, match="example inputs"):
        step.exportOnnx(path)
    with pytest.raises(tilegrad.Error, match="nothing but its loss"):
        step.exportOnnx(path, torch.ones(2))
    with pytest.raises(tilegrad.Error, match="no training graph"):
        tilegrad.inferenceModel(step.model).exportTrainingGraph(path, torch.ones(2))
    with pytest.raises(tilegrad.Error, match="Cannot write"):
        step.exportTrainingGraph(tmp_path / "absent" / "m.onnx", torch.ones(2))
    text = "g (float[N,2] x) => (float[N,2] y) { y = com.microsoft.TransposeMatMul(x, x) }"
    foreign = eager.nn.OnnxModule(model_of(text, domains=', "com.microsoft": 1'))
    with pytest.raises(tilegrad.Error, match="TransposeMatMul node 'y' runs on the host"):
        tilegrad.inferenceModel(foreign).exportOnnx(path, eager.ones(2, 2))
    assert list(tmp_path.iterdir()) == []


def test_plain_onnxruntime_continues_the_run_and_hands_it_back(tmp_path):
    (step, _), path = trainer(), tmp_path / "step.onnx"
    losses(step, range(2))
    step.exportTrainingGraph(path)
    check_standard(model := onnx.load(path))
    state = load_file(tmp_path / "step.safetensors")
    assert set(names(model.graph.input)) == {"images", "labels", *state}
    assert state["optimizer.0.lr"] == 0.01 and state["conv.weight"].shape == (3, 1, 3, 3)
    step.saveCheckpoint(tmp_path / "checkpoint")
    assert_same(load_file(tmp_path / "checkpoint"), state)

    batches = [batch(2), batch(3, size=9), batch(4, size=2)]
    theirs, state = continued(path, batches)
    assert theirs == pytest.approx([step(*b)[1].item() for b in batches], rel=1e-5)
    save_file(state, tmp_path / "back.safetensors")
    other, _ = trainer(seed=1)
    other.loadCheckpoint(tmp_path / "back.safetensors")
    assert_same(arrays(other.model), arrays(step.model), 1e-5)
    assert losses(other, range(2)) == pytest.approx(losses(step, range(2)), rel=1e-4)


def test_a_training_graph_is_one_update_with_its_accumulation(tmp_path):
    options = tilegrad.Options().deviceIterations(2).outputMode(tilegrad.OutputMode.All)
    options.Training.gradientAccumulation(3)
    (step, _), path = trainer(options=options), tmp_path / "step.onnx"
    step(*batch(0, 12))
    step.exportTrainingGraph(path)
    check_standard(path)
    images, labels = batch(1, 12)
    theirs, _ = continued(path, [(images[:6], labels[:6]), (images[6:], labels[6:])])
    assert theirs == pytest.approx(step(images, labels)[1].view(2, 3).sum(1).tolist(), rel=1e-5)


@pytest.mark.parametrize("held", [torch.Tensor.detach, torch.no_grad()(lambda w: w * 1)])
def test_detach_and_no_grad_last_into_the_training_graph(held, tmp_path):
    model = Function(lambda x, w: w * held(w))
    step = tilegrad.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    step.exportTrainingGraph(tmp_path / "s.onnx", torch.ones(1))
    results = run(tmp_path / "s.onnx", x=normal(1), **load_file(tmp_path / "s.safetensors"))
    assert results["w.next"] == pytest.approx(2.7)


def test_large_exports_use_external_data(tmp_path, monkeypatch):
    text = "g (float[N,300] x) => (float[N,2] y) { y = MatMul(x, w) }"
    model, x = SquaredError(model_of(text, w=(300, 2))), normal(3, 300)
    monkeypatch.setattr(writing, "EMBEDDED_LIMIT", 2000)
    tilegrad.inferenceModel(model.net).exportOnnx(path := tmp_path / "m.onnx", eager.tensor(x))
    assert path.stat().st_size < 2000
    check_standard(str(path))
    np.testing.assert_allclose(run(path, x=x)["output"], x @ model.net.w.detach().numpy(), 1e-4)
    assert_same(arrays(eager.nn.OnnxModule(path)), arrays(model.net))
