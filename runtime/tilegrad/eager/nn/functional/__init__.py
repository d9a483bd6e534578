"""Layers as functions, under the names of `torch.nn.functional`."""

from tilegrad.eager.nn.functional import _activations, _layers, _losses, _spatial
from tilegrad.eager.nn.functional._activations import *
from tilegrad.eager.nn.functional._layers import *
from tilegrad.eager.nn.functional._losses import *
from tilegrad.eager.nn.functional._spatial import *

__all__ = []
__all__ += _activations.__all__
__all__ += _layers.__all__
__all__ += _losses.__all__
__all__ += _spatial.__all__
