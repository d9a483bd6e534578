"""A model with every kind of state, and a plain onnxruntime loop to continue its training."""

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

import tilegrad
from tests.runtime.interchange.onnx_models import run


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)
        self.head, self.spare = nn.Linear(12, 4), nn.Linear(1, 1)
        self.head.bias.requires_grad = False

    def forward(self, images, labels):
        features = nn.functional.max_pool2d(self.norm(self.conv(images)).relu(), 2).flatten(1)
        logits = self.head(nn.functional.dropout(features, 0.25, self.training))
        return logits, nn.functional.cross_entropy(logits, labels)


def batch(number, size=6):
    random = torch.Generator().manual_seed(number)
    return torch.randn(size, 1, 4, 4, generator=random), torch.arange(size) % 4


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def trainer(seed=0, optimizer=adam, options=None):
    options = (options or tilegrad.Options()).clone().randomSeed(seed)
    torch.manual_seed(seed)
    model = Classifier()
    optimizer = optimizer(model.parameters())
    return tilegrad.trainingModel(model, options, optimizer), optimizer


def losses(step, numbers, size=6):
    return [step(*batch(number, size))[1].sum().item() for number in numbers]


def continued(path, batches):
    """The losses, and the last state."""
    state, found = load_file(path.with_suffix(".safetensors")), []
    for images, labels in batches:
        results = run(path, images=images.numpy(), labels=labels.numpy(), **state)
        state = {name: results[f"{name}.next"] for name in state}
        found.append(float(np.sum(results["loss"])))
    return found, state
