"""Operations, which are recorded in the current graph. A trailing `_` means in place."""

from tilegrad.xl.ops import collectives, elementwise, var_updates
from tilegrad.xl.ops.calls import CallSiteInfo, call, call_with_info, repeat
from tilegrad.xl.ops.elementwise import *
from tilegrad.xl.ops.host import host_load, host_store
from tilegrad.xl.ops.layers import average_pool, conv, layer_norm, matmul, max_pool, softmax
from tilegrad.xl.ops.layout import concat, flatten, gather, init, reshape, slice, split, transpose
from tilegrad.xl.ops.random import dropout, split_random_seed
from tilegrad.xl.ops.reductions import argmax, argmin, max, mean, min, prod, sum
from tilegrad.xl.ops.transfers import ipu_copy, remote_load, remote_store
from tilegrad.xl.ops.var_updates import scaled_add, scaled_add_

__all__ = [
    "CallSiteInfo",
    "argmax",
    "argmin",
    "average_pool",
    "call",
    "call_with_info",
    "collectives",
    "concat",
    "conv",
    "dropout",
    "flatten",
    "gather",
    "host_load",
    "host_store",
    "init",
    "ipu_copy",
    "layer_norm",
    "matmul",
    "max",
    "max_pool",
    "mean",
    "min",
    "prod",
    "remote_load",
    "remote_store",
    "repeat",
    "reshape",
    "scaled_add",
    "scaled_add_",
    "slice",
    "softmax",
    "split",
    "split_random_seed",
    "sum",
    "transpose",
    "var_updates",
]
__all__ += elementwise.__all__
