"""Optimizers, under the names of `torch.optim`."""

from tilegrad.eager.optim import lr_scheduler
from tilegrad.eager.optim._algorithms import SGD, Adam, AdamW, RMSprop
from tilegrad.eager.optim._optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
