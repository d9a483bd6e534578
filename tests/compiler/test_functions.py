"""PyTorch's own table of operators: each gives eager's results and gradients, or is refused."""

import re

import pytest
import torch
from torch.testing import assert_close

import tilegrad
from compiler.opinfo import OPERATORS, comparisons

REFUSED = re.compile(
    r"fft\.|stft|^(cdouble|cfloat|chalf|complex|polar|view_as_complex)$"
    r"|eig|svd|linalg\.polar|qr|^lu|\.lu|ldl|lstsq|pinv|matrix_rank|linalg\.(cond|norm|matrix_norm)|nuc"
    r"|i0|i1|bessel|kaiser|airy|polynomial|zeta|igamma|frexp|nextafter|hash_tensor|gcd|lcm"
    r"|allclose|histogram|segment_reduce|as_strided_scatter"
)
"""Operators that may be refused, for some samples at least."""

# Equal elements are common in these types, and PyTorch does not say which comes first.
TIES = {"topk", "sort", "argsort", "kthvalue", "mode"}


def check(name, dtype, count, tolerance, in_place=False):
    for sample, compiled, expected in comparisons(OPERATORS[name], dtype, count, in_place=in_place):
        try:
            results = compiled()
        except tilegrad.Error:
            if REFUSED.search(name):
                continue
            raise
        for got, want in zip(results, expected, strict=True):
            allowed = tolerance if want.dtype == dtype else 1e-5 * want.is_floating_point()
            scale = max(want.detach().double().abs().max().item(), 1) if want.numel() else 1
            assert_close(
                got, want, rtol=allowed, atol=allowed * scale, msg=lambda m, s=sample: f"{m}\n{s}"
            )


def taking(dtype, every=1):
    return [name for name, op in OPERATORS.items() if dtype in op.supported_dtypes("cpu")][::every]


@pytest.mark.parametrize("name", taking(torch.float32))
def test_float32(name):
    check(name, torch.float32, 3, 1e-4)


@pytest.mark.parametrize("name", taking(torch.float64))
def test_float64(name):
    check(name, torch.float64, 1, 1e-9)


@pytest.mark.parametrize(
    "name", [name for name in taking(torch.int64, every=2) if name not in TIES]
)
def test_int64(name):
    if "avg_pool" not in name:
        check(name, torch.int64, 1, 0)
    else:
        with pytest.raises(tilegrad.Error, match="averaging integers"):
            check(name, torch.int64, 1, 0)


@pytest.mark.parametrize(
    "name", [n for n in taking(torch.float32, 2) if OPERATORS[n].inplace_variant]
)
def test_in_place(name):
    check(name, torch.float32, 1, 1e-4, in_place=True)
