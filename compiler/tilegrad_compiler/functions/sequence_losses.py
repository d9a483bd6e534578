"""Connectionist temporal classification."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import Dim, has_symbols
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.functions.arithmetic import with_gradient_of
from tilegrad_compiler.functions.losses import MEAN, NONE, reduced
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.reductions import logsumexp
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import constant_pad_nd, stack, unsqueeze
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import pad
from tilegrad_compiler.operators.positions import positions, vector
from tilegrad_compiler.operators.reductions import largest

Lengths = Value | Sequence[Dim]
_NEVER = -1e30  # a logarithm of zero that keeps gradients finite


def _column(lengths: Lengths) -> Value:
    lengths = lengths.cast(INT64) if isinstance(lengths, Value) else vector(lengths)
    return lengths.reshape(lengths.size, 1)


def _longest(targets: Value, lengths: Value, frames: Dim) -> Dim:
    """Enough labels for any sequence that is possible."""
    if not has_symbols((targets.size, frames)):
        return min(targets.size, frames + 1)
    return current_interpreter().symbol_for(op.Max(largest(lengths, (0, 1)), 0).reshape())


def _padded_labels(targets: Value, lengths: Value, frames: Dim, blank: int) -> Value:
    """One row per sequence, even where the targets come joined end to end."""
    if targets.ndim == 1:
        places = positions(_longest(targets, lengths, frames))
        starts = op.CumSum(lengths, axis=0, reverse=False) - lengths
        places = op.Where(places < lengths, starts + places, 0)
        targets = op.Gather(targets, places, axis=0)
    return op.Where(positions(targets.shape[1]) < lengths, targets, blank)


def _log_likelihood(x: Value, labels: Value, frames: Value, lengths: Value, blank: int) -> Value:
    """Graves' forward recursion, over the labels with a blank on either side of each."""
    (time, batch, _), width = x.shape, 2 * labels.shape[1] + 1
    states = pad(unsqueeze(labels, 2), (1,), (0,), blank).reshape(batch, width - 1)
    states = pad(states, (0,), (1,), blank)
    may_skip = ~op.Equal(states, constant_pad_nd(states, (2, -2), blank))
    emissions = op.GatherElements(x, states.expand(time, batch, width), axis=2)

    def advance(old: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        step, skip = (constant_pad_nd(old[0], (n, -n), _NEVER) for n in (1, 2))
        ways = stack([old[0], step, op.Where(may_skip, skip, _NEVER)])
        return [op.Where(row[1] < frames, logsumexp(ways, 0) + row[0], old[0])], []

    places = positions(width)
    start = op.Where(places > 0, _NEVER, constant(0, x.dtype)).expand(batch, width)
    emissions = op.Where(emissions < _NEVER, _NEVER, emissions)
    (final,), _ = scan(advance, [start], [emissions, positions(time)])
    is_end = op.Equal(lengths * 2, places) | op.Equal(lengths * 2 - 1, places)
    return logsumexp(op.Where(is_end, final, _NEVER), 1)


@function()
@promoting(1)
def ctc_loss(
    log_probs: Value,
    targets: Value,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Value:
    x = log_probs if log_probs.ndim == 3 else unsqueeze(log_probs, 1)
    time, frames, lengths = x.shape[0], _column(input_lengths), _column(target_lengths)
    fits = (frames >= 0) & (frames <= time) & (lengths >= 0) & (lengths <= targets.shape[-1])
    frames = checked(frames, fits, "An input or target length of ctc_loss is out of range.")
    labels = _padded_labels(targets.cast(INT64), lengths, time, blank)
    losses = -_log_likelihood(x, labels, frames, lengths, blank)
    # PyTorch's gradient has this term too, which a log_softmax before it cancels.
    is_read = positions(time, 2) < frames
    mass = op.Where(is_read, op.Exp(x), 0).sum((0, 2), keepdims=False)
    is_impossible, losses = losses > -_NEVER / 2, with_gradient_of(losses, losses + mass)
    undefined = with_gradient_of(
        constant(math.inf, x.dtype).expand(*mass.shape),
        mass * op.Where(is_impossible, math.nan, constant(0, x.dtype)),
    )
    losses = op.Where(is_impossible, 0 if zero_infinity else undefined, losses)
    if reduction == MEAN:
        losses = losses / op.Max(lengths, 1).reshape(losses.size).cast(x.dtype)
    return (
        losses.reshape()
        if reduction == NONE and log_probs.ndim == 2
        else reduced(losses, reduction)
    )
