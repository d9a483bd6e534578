"""A script as PopTorch's users write them. `tilegrad run models/poptorch_digits.py` trains it."""

from __future__ import annotations

import digits_data
import poptorch
import torch
from torch import Tensor, nn

EPOCHS = 30


class Classifier(nn.Module):
    """A convolution on IPU 0, and a perceptron on IPU 1."""

    def __init__(self) -> None:
        super().__init__()
        features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.Flatten())
        head = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(16 * 6 * 6, 64), nn.ReLU(), nn.Linear(64, 10)
        )
        self.features = poptorch.BeginBlock(features, "features", ipu_id=0)
        self.head = poptorch.BeginBlock(head, "head", ipu_id=1)
        self.loss = nn.CrossEntropyLoss()

    def forward(
        self, images: Tensor, labels: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The logits, and with labels the loss too."""
        logits: Tensor = self.head(self.features(images))
        return logits if labels is None else (logits, self.loss(logits, labels))


def main() -> None:
    """Trains, and prints the accuracy."""
    training, held_out = (tuple(map(torch.from_numpy, split)) for split in digits_data.load())
    options = poptorch.Options().deviceIterations(4).randomSeed(0)
    options.Training.gradientAccumulation(4)
    dataset = torch.utils.data.TensorDataset(*training)
    loader = poptorch.DataLoader(
        options, dataset, 8, shuffle=True, mode=poptorch.DataLoaderMode.Async
    )

    model = Classifier()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    training_model = poptorch.trainingModel(model, options, optimizer)
    for epoch in range(1, EPOCHS + 1):
        for images, labels in loader:
            _, loss = training_model(images, labels)
        scheduler.step()
        training_model.setOptimizer(optimizer)
        print(f"epoch {epoch:2}, loss {loss.item():.4f}")
    training_model.detachFromDevice()

    inference_model = poptorch.inferenceModel(model.eval(), poptorch.Options().deviceIterations(4))
    images, labels = held_out
    accuracy = (inference_model(images).argmax(1) == labels).float().mean()
    print(f"Accuracy on held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
