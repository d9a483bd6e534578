"""Trains a small PyTorch convolutional network on handwritten digits."""

from __future__ import annotations

import sys

import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import tilegrad
from models import digits_data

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
    torch.manual_seed(0)
    training, held_out = (tuple(map(torch.from_numpy, split)) for split in digits_data.load())
    loader = DataLoader(TensorDataset(*training), batch_size=32, shuffle=True)
    model = DigitClassifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    step = tilegrad.trainingModel(model, optimizer=optimizer)

    with Progress() as progress:
        bar = progress.add_task("compiling", total=epochs * len(loader))
        for epoch in range(1, epochs + 1):
            for images, labels in loader:
                _, loss = step(images, labels)
                progress.update(bar, advance=1, description=f"epoch {epoch:2}, loss {loss:.4f}")
            schedule.step()

    # The plain PyTorch model has the trained weights.
    images, labels = held_out
    logits, _ = model.eval()(images, labels)
    return float((logits.argmax(1) == labels).float().mean())


def on_an_ipu() -> tilegrad.Report:
    model, batch = DigitClassifier(), (torch.zeros(32, 1, 8, 8), torch.zeros(32, dtype=torch.int64))
    return tilegrad.estimate(model, *batch, optimizer=torch.optim.AdamW(model.parameters()))


if __name__ == "__main__":
    accuracy = train()
    print(f"Accuracy of the host model on held-out digits: {accuracy:.1%}")
    print(f"\nThe same training step on a simulated IPU\n{on_an_ipu()}")
    sys.exit(accuracy < GOAL)
