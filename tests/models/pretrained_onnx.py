"""Fine-tunes MiniLM's ONNX files from the Hugging Face Hub. `make test-models` runs this file."""

import subprocess
import sys

import numpy as np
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

    def served(file):
        return onnxruntime.InferenceSession(file).run(None, inputs)[0]

    def encoded():
        return tilegrad.inferenceModel(model.encoder)(
            **{k: eager.tensor(x) for k, x in inputs.items()}
        )

    before = served(path)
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
    assert np.abs(served(saved) - before).max() > 0.1
    if name == "model":
        np.testing.assert_allclose(encoded().numpy(), served(saved), atol=1e-4)
    assert "torch" not in sys.modules


@pytest.mark.parametrize("case", [("model", 1e-4, 15), ("model_quantized", 1e-2, 30)], ids=str)
def test_minilm_fine_tunes_without_pytorch(case, tmp_path):
    subprocess.run([sys.executable, __file__, *map(str, case), tmp_path / "m.onnx"], check=True)


if __name__ == "__main__":
    fine_tune(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
