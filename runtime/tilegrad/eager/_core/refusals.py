"""The element types that PyTorch refuses, and for which the functions would truncate silently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INTEGERS
from tilegrad_compiler.errors import Error

_FLOATS_ONLY = """
    frac lerp var.correction std.correction linalg_vector_norm renorm _softmax _log_softmax
    linalg_inv linalg_det linalg_solve linalg_cholesky leaky_relu _prelu_kernel elu celu gelu mish
    softplus hardsigmoid hardswish log_sigmoid_forward glu dropout native_batch_norm rms_norm
    native_layer_norm native_group_norm scaled_dot_product_attention _adaptive_avg_pool2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    nll_loss_forward cross_entropy_loss uniform normal_ exponential
"""
_NO_BOOLEANS = """
    neg sub fmod remainder floor_divide addcmul matmul mm bmm mv dot einsum linear addmm addmv
    addbmm baddbmm convolution linalg_cross
"""
_ALLOWED = dict.fromkeys(_FLOATS_ONLY.split(), FLOATS)
_ALLOWED |= dict.fromkeys(_NO_BOOLEANS.split(), FLOATS | INTEGERS)
_WITH_FACTORS = frozenset(
    ["add", "sub", "addcmul", "addmm", "addmv", "addr", "addbmm", "baddbmm", "index_add"]
)


def check_operands(name: str, tensors: Sequence[Tensor]) -> None:
    if tensors and name in _ALLOWED and tensors[0]._array.dtype not in _ALLOWED[name]:
        is_mask = tensors[0]._array.dtype == BOOL
        raise Error(
            f"{name.partition('.')[0].strip('_')} is not implemented for {tensors[0].dtype}. "
            f"Convert it with float(){', or use logical operators' if is_mask else ''}."
        )


def check_factors(name: str, args: Sequence[Any], result: Any) -> None:
    is_whole = name in _WITH_FACTORS and not result.is_floating_point()
    if is_whole and any(isinstance(a, float) and a % 1 for a in args):
        raise Error(f"The factors of {name} must be whole numbers for integer tensors.")
