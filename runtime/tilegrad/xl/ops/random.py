"""Random operations. A seed is a tensor of two uint32, and the same seed gives the same draws."""

from __future__ import annotations

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check
from tilegrad.xl.nodes import compute, compute_all
from tilegrad.xl.tensor import Tensor, require_current
from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.values import Value, full, op


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    check(0 <= p < 1, f"p must be at least 0 and below 1, not {p}.")

    def drop(x: Value, seed: Value) -> Value:
        return op.SeededDropout(x, seed.cast(INT64), rate=float(p), stream=0)

    return compute("dropout", drop, t, _checked(seed_tensor))


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """`n` new seeds."""

    def split(old: Value) -> list[Value]:
        like, state = full((2,), 0, FLOAT32), old.cast(INT64)
        draws = (op.SeededUniform(like, state, stream=i + 1) for i in range(n))
        return [(draw * 2.0**24).cast(old.dtype) for draw in draws]

    return tuple(compute_all("split_random_seed", split, _checked(seed)))


def _checked(seed: Tensor) -> Tensor:
    require_current(seed)
    check((seed.shape, seed.dtype) == ((2,), dtypes.uint32), f"The seed {seed} is not uint32[2].")
    return seed
