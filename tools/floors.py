"""A step's floor: its matrix arithmetic, at the best rate that a large product reaches."""

from __future__ import annotations

import timeit
from functools import cache
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import FlopCounterMode

from workloads import Workload


@cache
def best_rate(dtype: torch.dtype, size: int = 1536) -> float:
    """In operations a second, of PyTorch's BLAS or of oneDNN with a weight packed beforehand."""
    (a, b), onednn = torch.randn(2, size, size, dtype=dtype), torch.ops.mkldnn
    products = [lambda: a @ b]
    if torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or onednn._is_mkldnn_bf16_supported()
    ):
        packed = onednn._reorder_linear_weight(b, size)
        products.append(lambda: onednn._linear_pointwise(a, packed, None, "none", [], ""))
    # Often enough to meet a quiet moment.
    return 2 * size**3 / min(min(timeit.repeat(run, number=1, repeat=30)) for run in products)


def operations(workload: Workload) -> int:
    """Causal attention counts half. PyTorch's own rule overcounts a grouped gradient."""

    def attention(query: Size, key: Size, *rest: object, **_: object) -> int:
        return 4 * query.numel() * key[-2] // (2 if any(flag is True for flag in rest) else 1)

    def convolution(x: Size, weight: Size, *_: object, out_shape: Size) -> int:
        return 2 * out_shape.numel() * weight[1:].numel()

    def its_gradients(g: Size, x: Size, weight: Size, *rest: Any, **_: object) -> int:
        return int(sum(rest[-1][:2])) * convolution(x, weight, out_shape=g)

    aten = torch.ops.aten
    rules = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda _, *rest, **named: 2 * attention(*rest, **named)
        ),
        aten.convolution: convolution,
        aten.convolution_backward: its_gradients,
    }
    with (
        torch.backends.mkldnn.flags(False, allow_tf32=None),  # whose recurrences are not counted
        FlopCounterMode(display=False, custom_mapping=rules) as counter,
    ):
        workload.model()(*workload.batch()).backward()
    return int(counter.get_total_flops())
