"""Embedding tables and bags."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import INT64, widened
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import Value, full, op
from tilegrad_compiler.functions.arithmetic import with_gradient_of
from tilegrad_compiler.functions.reductions import linalg_vector_norm
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.scattering import index_copy, segments
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.operators.reductions import per

SUM, MEAN, MAX = range(3)


@function()
def embedding(
    weight: Value,
    indices: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    size, indices = weight.shape[0], indices.cast(INT64)
    rows = op.Gather(weight, without_wraparound(indices, size), axis=0)
    if scale_grad_by_freq:
        frequency = op.Gather(_counts(indices, size), indices, axis=0)
        rows = with_gradient_of(rows, per(rows, frequency.reshape(*indices.shape, 1)))
    if padding_idx >= 0:
        padding = op.Equal(indices, padding_idx).reshape(*indices.shape, 1)
        rows = with_gradient_of(rows, op.Where(padding, 0, rows))
    return rows


def _counts(indices: Value, size: Dim) -> Value:
    return op.GatherGrad(full(indices.shape, 1, INT64), indices, axis=0, size=size)


@function()
def embedding_renorm(weight: Value, indices: Value, max_norm: float, norm_type: float) -> Value:
    indices = indices.reshape(indices.size)
    rows = op.Gather(weight, indices, axis=0)
    norms = linalg_vector_norm(rows, norm_type, 1, keepdim=True)
    shrunk = rows * op.Where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return index_copy(weight, 0, indices, shrunk)


@function("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Sequence[Value | None]:
    """The bags, then three results that only PyTorch's own backward pass reads."""
    count, bags = indices.size, offsets.size - include_last_offset
    rows = embedding(weight, indices, scale_grad_by_freq=scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(count, 1)
    owners = segments(offsets.cast(INT64), count) - 1
    owners = checked(owners, owners >= 0, "offsets[0] has to be 0.")
    owners = op.Where(op.Equal(indices.cast(INT64), padding_idx), bags, owners)  # a spare bag
    if mode == MAX:
        y = _largest_rows(rows, owners, bags + 1)
    else:
        y = op.GatherGrad(rows.cast(widened(rows.dtype)), owners, axis=0, size=bags + 1)
    if mode == MEAN:
        y = y / op.Max(_counts(owners, bags + 1), 1).reshape(bags + 1, 1).cast(y.dtype)
    return narrow(y, 0, 0, bags).cast(rows.dtype), None, None, None


def _largest_rows(rows: Value, owners: Value, bags: Dim) -> Value:
    """In each column the first of a bag's largest, or zero for an empty bag."""
    count, shape = rows.shape[0], (bags, rows.shape[1])
    places = owners.reshape(count, 1).expand(*rows.shape)
    peaks = op.ScatterElements(
        full(shape, -math.inf, rows.dtype), places, rows, axis=0, reduction="max"
    )
    is_peak = op.Equal(rows, op.Gather(peaks, owners, axis=0)) | op.IsNaN(rows)
    numbers = op.Where(is_peak, positions(count, 1), count)
    first = op.ScatterElements(full(shape, count, INT64), places, numbers, axis=0, reduction="min")
    return op.GatherElements(pad(rows, (0, 0), (1, 0)), first, axis=0)
