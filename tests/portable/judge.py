"""Loads a state that was trained elsewhere into the PyTorch model, and holds that to its goal."""

import sys

import torch

import tilegrad
from models import digits, digits_data

images, labels = map(torch.from_numpy, digits_data.load()[1])
model = digits.DigitClassifier().eval()
tilegrad.inferenceModel(model).loadCheckpoint(sys.argv[1])
accuracy = float((model(images, labels)[0].argmax(1) == labels).float().mean())
print(f"{sys.argv[1]}: {accuracy:.1%} on held-out digits")
sys.exit(accuracy < digits.GOAL)
