"""Packed sequences: the real rows of a padded batch, time step by time step, longest first."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import Dim, agree
from tilegrad_compiler.core.values import Value, constant, current_interpreter, full, op
from tilegrad_compiler.functions.masks import first_set
from tilegrad_compiler.functions.promotion import Number
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import select
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.operators.table import require


def _merged(x: Value) -> Value:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


class Packing:
    """Where `count` rows lie in a batch that is padded to [time, batch]."""

    def __init__(self, batch_sizes: Value, batch: Dim, count: Dim) -> None:
        (self._time,), self._batch, self._count = batch_sizes.shape, batch, count
        self._is_real = positions(batch) < batch_sizes.reshape(self._time, 1)
        self.lengths = self._is_real.cast(INT64).sum((0,), keepdims=False)
        self._starts = op.CumSum(batch_sizes, axis=0, reverse=False) - batch_sizes
        self._places = first_set(self._is_real, count)

    def _times(self, reverse: bool) -> Value:
        """Reversal is within each sequence's own length."""
        times = positions(self._time, 1)
        return op.Where(self._is_real, self.lengths - 1 - times, times) if reverse else times

    def padded(self, data: Value, filler: Value, reverse: bool = False) -> Value:
        """`filler` is one more row."""
        rows = op.Gather(self._starts, self._times(reverse), axis=0) + positions(self._batch)
        rows = op.Where(self._is_real, rows, self._count)
        return op.Gather(op.Concat(data, filler, axis=0), rows, axis=0)

    def packed(self, x: Value, reverse: bool) -> Value:
        rows = _merged(self._times(reverse) * self._batch + positions(self._batch))
        return op.Gather(_merged(x), op.Gather(rows, self._places, axis=0), axis=0)

    def last(self, x: Value) -> Value:
        rows = (self.lengths - 1) * self._batch + positions(self._batch)
        return op.Gather(_merged(x), rows, axis=0)


@function("_pack_padded_sequence")
def pack(x: Value, lengths: Value, batch_first: bool) -> Sequence[Value]:
    """The rows, and how many there are at each time."""
    x = x.swap(0, 1) if batch_first else x
    (time, batch), symbol_for = x.shape[:2], current_interpreter().symbol_for
    require(x.size, "Cannot pack empty tensors.")
    require(agree(lengths.shape, (batch,)), f"Expected {batch} lengths, but got {lengths}.")
    is_sorted = narrow(lengths, 0, 1, batch) <= narrow(lengths, 0, 0, batch - 1)
    lengths = checked(lengths, is_sorted, "`lengths` array must be sorted in decreasing order.")
    fits = (lengths > 0) & (lengths <= time)
    lengths = checked(lengths, fits, "Each length must be from 1 to that of the padded sequences.")
    longest = symbol_for(select(lengths, 0, 0), 1)
    count = symbol_for(lengths.sum((0,), keepdims=False), 1)
    is_real = positions(longest, 1) < lengths
    rows = op.Gather(_merged(x), first_set(is_real, count), axis=0)
    return rows, is_real.cast(INT64).sum((1,), keepdims=False)


@function("_pad_packed_sequence")
def unpack(
    data: Value, batch_sizes: Value, batch_first: bool, padding_value: Number, total_length: Dim
) -> Sequence[Value]:
    """The padded batch, and the sequences' lengths."""
    batch = current_interpreter().symbol_for(select(batch_sizes, 0, 0), 1)
    if total_length != batch_sizes.size and total_length > 0:
        fits = constant(batch_sizes.size, INT64) <= total_length
        numbers = checked(positions(total_length), fits, "total_length is less than a length.")
        ended = pad(batch_sizes, (0,), (1,))
        batch_sizes = op.Gather(ended, op.Min(numbers, batch_sizes.size), axis=0)
    packing = Packing(batch_sizes, batch, data.shape[0])
    y = packing.padded(data, full((1, *data.shape[1:]), padding_value, data.dtype))
    return y.swap(0, 1) if batch_first else y, packing.lengths
