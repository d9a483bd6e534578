"""A GAN with a gradient penalty learns to draw digits. Its whole step is one program."""

from __future__ import annotations

import copy

import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor, nn

import tilegrad
from models import digits_data

NOISE, PIXELS, BATCH = 16, 64, 64


def perceptron(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def train(real: Tensor, steps: int = 8000) -> Tensor:
    """Returns as many drawings as it was shown, by the average of the generator's weights."""
    torch.manual_seed(0)
    generator = nn.Sequential(perceptron(NOISE, PIXELS), nn.Sigmoid())
    critic, average = perceptron(PIXELS, 1), copy.deepcopy(generator).requires_grad_(False)
    for_generator, for_critic = (
        torch.optim.Adam(x.parameters(), 1e-3, (0.5, 0.99)) for x in (generator, critic)
    )

    @tilegrad.jit
    def step(images: Tensor) -> None:
        fakes, images = generator(torch.randn(BATCH, NOISE)), images.detach().requires_grad_()
        scores = critic(images)
        (slopes,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
        errors = F.softplus(-scores) + F.softplus(critic(fakes.detach()))
        for_critic.zero_grad()
        (errors.mean() + 0.1 * slopes.square().sum(1).mean()).backward()
        for_critic.step()

        for_generator.zero_grad()
        F.softplus(-critic(fakes)).mean().backward()
        for_generator.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), generator.parameters(), strict=True):
                slow.lerp_(fast, 0.01)

    for _ in track(range(steps), description="training"):
        step(real[torch.randint(len(real), (BATCH,))])
    drawings: Tensor = average(torch.randn(len(real), NOISE))
    return drawings


def digits() -> Tensor:
    return torch.from_numpy(digits_data.load()[0].images).flatten(1)


if __name__ == "__main__":
    for row in train(digits())[:8].view(8, 8, 8).transpose(0, 1):
        print("  ".join("".join(" .:+#"[round(4 * x)] for x in line) for line in row.tolist()))
