"""Trains a small convolutional network on handwritten digits, without PyTorch."""

from __future__ import annotations

import sys

from rich.progress import track

import tilegrad
from models import digits_data
from tilegrad import eager
from tilegrad.eager import Tensor, nn

GOAL = 0.97


class DigitClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(images)
        return logits, nn.functional.cross_entropy(logits, labels)


def train(epochs: int = 20) -> float:
    """Returns the accuracy on held-out digits."""
    eager.manual_seed(0)
    training, held_out = (tuple(map(eager.from_numpy, split)) for split in digits_data.load())
    model = DigitClassifier()
    optimizer = eager.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = eager.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    step = tilegrad.trainingModel(model, optimizer=optimizer)

    images, labels = training
    for _ in track(range(epochs), "training"):
        for batch in eager.randperm(len(images)).split(32):
            step(images[batch], labels[batch])
        schedule.step()

    # The eager model has the trained weights.
    images, labels = held_out
    with eager.no_grad():
        logits, _ = model.eval()(images, labels)
    return float((logits.argmax(1) == labels).float().mean())


if __name__ == "__main__":
    accuracy = train()
    print(f"Accuracy of the eager model on held-out digits: {accuracy:.1%}")
    sys.exit(accuracy < GOAL)
