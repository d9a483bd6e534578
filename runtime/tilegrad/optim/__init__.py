"""PopTorch's optimizers, with its formulas. They step eagerly too."""

from tilegrad.poptorch.optim.algorithms import LAMB, SGD, Adam, AdamW, RMSprop
from tilegrad.poptorch.optim.base import Optimizer, VariableAttributes

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]
