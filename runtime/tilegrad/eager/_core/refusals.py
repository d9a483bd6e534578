"""Arguments that PyTorch refuses, which the functions would truncate or stumble over."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INTEGERS
from tilegrad_compiler.errors import Error, InvalidTypeError, InvalidValueError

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


def _spoken(name: str) -> str:
    return name.partition(".")[0].strip("_")


def check_operands(name: str, tensors: Sequence[Tensor]) -> None:
    if tensors and name in _ALLOWED and tensors[0]._array.dtype not in _ALLOWED[name]:
        is_mask = tensors[0]._array.dtype == BOOL
        raise Error(
            f"{_spoken(name)} is not implemented for {tensors[0].dtype}. "
            f"Convert it with float(){', or use logical operators' if is_mask else ''}."
        )


def check_factors(name: str, args: Sequence[Any], result: Any) -> None:
    is_whole = name in _WITH_FACTORS and not result.is_floating_point()
    if is_whole and any(isinstance(a, float) and a % 1 for a in args):
        raise Error(f"The factors of {name} must be whole numbers for integer tensors.")


def foreign_tensor(x: Any) -> Error:
    return InvalidTypeError(
        f"A {type(x).__module__}.{type(x).__name__} is not a tensor of tilegrad.eager. Convert it "
        "with eager.from_dlpack."
    )


def unfit_arguments(name: str, args: Sequence[Any], cause: Exception) -> Error:
    """For what numpy or Python raised inside a function, in terms that its caller never used."""
    shown = [
        f"{x.dtype._numpy}{list(x.shape)}" if isinstance(x, Tensor) else reprlib.repr(x)
        for x in args
    ]
    opening = f"{_spoken(name)} cannot take ({', '.join(shown)}): {str(cause).rstrip('.')}."
    if isinstance(cause, ValueError):
        return InvalidValueError(opening)
    return InvalidTypeError(f"{opening} Pass tensors for operands, and integers for sizes.")
