"""Trains on OpenVINO and on the CPU, from one state, and compares the losses and the faults."""

import sys
from pathlib import Path

import numpy as np

import tilegrad
from models.eager_digits import DigitClassifier
from tilegrad import eager
from tilegrad.eager import nn

OPENVINO = "OpenVINOExecutionProvider"
folder = Path(sys.argv[1])
data = np.load(folder / "digits.npz")
batches = list(zip(*(eager.tensor(data[key]).split(32) for key in data), strict=True))


class Reader(nn.Module):
    """Reads a digit's pixels as tokens."""

    def __init__(self, dropout=0.1):
        super().__init__()
        self.embedding, self.head = nn.Embedding(17, 8), nn.Linear(64 * 8, 10)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)

    def forward(self, images, labels):
        logits = self.head(self.layer(self.embedding((images.flatten(1) * 16).long())).flatten(1))
        return logits, nn.functional.cross_entropy(logits, labels)


def trainer(make, provider, accumulation=1):
    options = tilegrad.Options().useExecutionProviders([provider]).randomSeed(2**40 + 1)
    options.Training.gradientAccumulation(accumulation)
    model = make()
    return tilegrad.trainingModel(model, options, eager.optim.AdamW(model.parameters()))


def compare(name, make, count, accumulation=1, state=None):
    found = []
    for provider in ("CPUExecutionProvider", OPENVINO):
        step = trainer(make, provider, accumulation)
        if state:
            step.loadCheckpoint(state)
        found.append(np.array([step(*batch)[1].item() for batch in batches[:count]]))
    ours, theirs = found
    gap = np.abs(theirs / ours - 1).max()
    print(f"OpenVINO, {name}: loss {theirs[0]:.3f} to {theirs[-1]:.3f}, the CPU's within {gap:.0e}")
    np.testing.assert_allclose(theirs, ours, rtol=1e-3)
    return step.model


model = compare("digits", DigitClassifier, len(batches), state=folder / "step.safetensors").eval()
served = tilegrad.inferenceModel(model, tilegrad.Options().useExecutionProviders([OPENVINO]))
loss = model(*batches[0])[1].item()
assert loss < 1, "the host's model lacks the trained weights"
np.testing.assert_allclose(served(*batches[0])[1].item(), loss, rtol=1e-3)

compare("transformer", Reader, 10)
compare("accumulation", lambda: Reader(dropout=0), 10, accumulation=2)
for step, images, cause in [
    (trainer(Reader, OPENVINO, accumulation=2), batches[0][0], "64-bit integers"),
    (trainer(lambda: Reader().double(), OPENVINO), batches[0][0].double(), "float64"),
]:
    try:
        step(images, batches[0][1])
    except tilegrad.Error as error:
        assert cause in str(error), error
    else:
        sys.exit(f"OpenVINO was given {cause}.")


# OpenVINO lets a bad index pass, so these errors are the graph's own.
images, labels = batches[0]
for accumulation in (1, 2):
    step = trainer(lambda: Reader(dropout=0), OPENVINO, accumulation)
    step(images, labels)
    before = {name: x.numpy().copy() for name, x in step.state_dict().items()}
    for bad, cause in [
        ((images + 2, labels), "(in embedding)"),
        ((images - 1, labels), "(in embedding)"),
        ((images, labels + 1), "cross_entropy"),
        ((images, labels + 2**32), "32 bits"),
    ]:
        try:
            step(*bad)
        except tilegrad.Error as error:
            assert "out of range" in error.message and cause in str(error), error
        else:
            sys.exit("OpenVINO trained on a bad index.")
    np.testing.assert_equal({name: x.numpy() for name, x in step.state_dict().items()}, before)
print("OpenVINO trains on no bad label or token.")
