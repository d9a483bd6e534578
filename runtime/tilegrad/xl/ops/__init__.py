"""Operations, which are recorded in the current graph. A trailing `_` means in place."""

from tilegrad.xl.ops import collectives, elementwise, var_updates
from tilegrad.xl.ops.calls import CallSiteInfo, call, call_with_info, repeat
from tilegrad.xl.ops.elementwise import *
from tilegrad.xl.ops.host import host_load, host_store
from tilegrad.xl.ops.layers import conv, layer_norm, matmul, softmax
from tilegrad.xl.ops.layout import concat, flatten, gather, reshape, slice, split, transpose
from tilegrad.xl.ops.reductions import argmax, argmin, max, mean, min, prod, sum
from tilegrad.xl.ops.var_updates import scaled_add, scaled_add_

__all__ = [
    "CallSiteInfo",
    "argmax",
    "argmin",
    "call",
    "call_with_info",
    "collectives",
    "concat",
    "conv",
    "flatten",
    "gather",
    "host_load",
    "host_store",
    "layer_norm",
    "matmul",
    "max",
    "mean",
    "min",
    "prod",
    "repeat",
    "reshape",
    "scaled_add",
    "scaled_add_",
    "slice",
    "softmax",
    "split",
    "sum",
    "transpose",
    "var_updates",
]
__all__ += elementwise.__all__
