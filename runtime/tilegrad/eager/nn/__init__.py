"""Modules and layers, under the names of `torch.nn`."""

from tilegrad.eager.nn import _linear, _norms, _stateless, functional, init, utils
from tilegrad.eager.nn._attention import (
    MultiheadAttention,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from tilegrad.eager.nn._containers import (
    ModuleDict,
    ModuleList,
    ParameterDict,
    ParameterList,
    Sequential,
)
from tilegrad.eager.nn._linear import *
from tilegrad.eager.nn._module import Module
from tilegrad.eager.nn._norms import *
from tilegrad.eager.nn._onnx import OnnxModule
from tilegrad.eager.nn._parameter import Parameter
from tilegrad.eager.nn._stateless import *

__all__ = [
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "OnnxModule",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "Sequential",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "functional",
    "init",
    "utils",
]
__all__ += _linear.__all__
__all__ += _norms.__all__
__all__ += _stateless.__all__
