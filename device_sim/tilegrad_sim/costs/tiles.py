"""Kernels other than products, from sizes alone. The vendor's estimators give the figures."""

from __future__ import annotations

import math

from tilegrad_sim.costs.kernel import Cycles, Kernel, divide_up
from tilegrad_sim.targets.target import Target

Pair = tuple[int, int]
VECTOR_BYTES = 8
_LEAST_BYTES = 128  # a tensor is not spread more thinly than this
_WIDEST_REDUCTION = 32
_OUTPUT_CYCLES = 10  # to finish one result of a reduction
_INDEX_CYCLES = 19
WORD_BYTES, _GRAIN_BYTES = 4, 32
_EXCHANGE_BYTES, _FRAGMENT_BYTES = 50, 12  # of code
IN_PLACE = 2 / 3
"""Of the cycles, for arithmetic that writes over its operand."""
_LARGE_WINDOW = 16  # taps
_CHANNEL_BYTES = 16  # of one position, that lie together
_TAP_CYCLES, _TAP_GRADIENT_CYCLES = 3, 5  # per vector


def spread(target: Target, size: int) -> int:
    """The number of tiles that hold a tensor of `size` bytes."""
    return max(1, min(target.tiles, divide_up(size, _LEAST_BYTES)))


def share(size: int, tiles: int) -> int:
    """The bytes on each tile, in whole vectors."""
    return divide_up(size, tiles * VECTOR_BYTES) * VECTOR_BYTES


def compute(target: Target, cycles: float) -> Kernel:
    """One launch of a kernel that works for so many cycles."""
    return Kernel(Cycles(compute=target.launch_cycles + cycles))


def receive(target: Target, size: float, tiles: int) -> Kernel:
    """Each of `tiles` tiles receives `size` bytes, while it sends."""
    cycles = Cycles(exchange=size / target.exchange_bytes_per_cycle, sync=target.sync_cycles)
    return Kernel(cycles, math.ceil(size), tiles, min(1, _code_for(target, size / _LEAST_BYTES)))


def _code_for(target: Target, fragments: float) -> float:
    return (_EXCHANGE_BYTES + fragments * _FRAGMENT_BYTES) / max(target.exchange_code_bytes, 1)


def into_rows(target: Target, size: int, width: int) -> Kernel:
    """Gathers whole rows, element by element, from the small grains that a product leaves."""
    tiles = spread(target, size)
    held = share(size, tiles)
    arrival = receive(target, held, tiles)._replace(
        exchanges=_code_for(target, held / _GRAIN_BYTES)
    )
    return arrival.then(compute(target, held / width * target.gather_cycles))


def rearrange(target: Target, size: int, turned: bool = False) -> Kernel:
    """Copies a tensor into another layout. If `turned`, its innermost axis changes too."""
    tiles = spread(target, size)
    held = share(size, tiles)
    rate = target.transpose_bytes_per_cycle if turned else target.copy_bytes_per_cycle
    copy = compute(target, held / rate)._replace(scratch=held * (1 + turned), tiles=tiles)
    return receive(target, held, tiles).then(copy)


def elementwise(target: Target, elements: int, tiles: int, rate: float) -> Kernel:
    """`rate` is in cycles per element."""
    return compute(target, divide_up(elements, tiles) * rate)


def distinct(elements: int, of: int, tiles: int) -> int:
    """How many of a small tensor's elements meet one tile's block of a large one of size `of`."""
    held = divide_up(of, tiles)
    return min(elements, max(math.isqrt(held), divide_up(elements, tiles)))


def summation(target: Target, elements: int, results: int, width: int) -> Kernel:
    """A sum of float16 is made in float32, and then converted."""
    kernel = reduction(target, elements, results, width)
    return kernel.then(compute(target, 0)) if width == 2 else kernel


def reduction(target: Target, elements: int, results: int, width: int, rate: float = 0) -> Kernel:
    """Each tile reduces what it holds. Then float32 partial results meet, in one or two stages."""
    tiles = spread(target, elements * width)
    held, partials = divide_up(elements, tiles), distinct(results, elements, tiles)
    work = held * (rate + width / target.reduction_bytes_per_cycle) + partials * _OUTPUT_CYCLES
    kernel = compute(target, work)._replace(scratch=2 * 4 * partials, tiles=tiles)
    sharers = tiles * partials // max(results, 1)
    while sharers > 1:
        met = min(sharers, _WIDEST_REDUCTION)
        size = 4 * max(partials, met * 2)
        gathering = met * (_OUTPUT_CYCLES + target.fragment_cycles)
        add = compute(target, size / target.reduction_bytes_per_cycle + gathering)
        kernel = kernel.then(receive(target, size, tiles)._replace(scratch=0)).then(add)
        sharers //= met
    return kernel


def lookup(target: Target, rows: int, row_bytes: int, indices: int) -> Kernel:
    """Reads or adds to rows of a table. Exchange is static, so every tile scans its indices.

    It scans them again to choose among the tiles' answers. The plan is that with least scratch.
    """
    columns = max(1, min(target.tiles, row_bytes // WORD_BYTES))
    held, rest = divide_up(row_bytes, columns), target.tiles // columns

    def cost(index_split: int) -> Kernel:
        row_split, scanned = min(rows, rest // index_split), divide_up(indices, index_split)
        tiles = columns * index_split * row_split
        table = divide_up(rows, row_split) * held if index_split > 1 else 0
        scan = compute(target, scanned * (_INDEX_CYCLES + held))
        result = receive(target, scanned * held, tiles)
        return receive(target, 4 * scanned + table, tiles).then(scan).feeding(result).then(scan)

    splits = {rest // row_split for row_split in range(1, rest + 1)}
    return min(map(cost, sorted(splits)), key=lambda plan: (plan.scratch, plan.cycles.total))


def pick(target: Target, indices: int, width: int) -> Kernel:
    """Reads or writes single elements, each on the tile that holds its row."""
    tiles = max(1, min(target.tiles, indices))
    held = divide_up(indices, tiles)
    return receive(target, held * (4 + width), tiles).then(compute(target, held * _INDEX_CYCLES))


def pool(target: Target, results: int, taps: Pair, stride: Pair, gradient: bool) -> Kernel:
    """Each tile takes a square of the results, whose size is in bytes, and starts each row anew."""
    load = results * divide_up(math.prod(taps), _LARGE_WINDOW)  # which may be much, for few results
    tiles = max(1, min(spread(target, load), divide_up(results, _CHANNEL_BYTES)))
    held = share(results, tiles)
    side = math.sqrt(max(1, held / _CHANNEL_BYTES))
    reads = math.prod((side - 1) * min(s, k) + k for k, s in zip(taps, stride, strict=True))
    rate = _TAP_GRADIENT_CYCLES if gradient else _TAP_CYCLES
    work = math.prod(taps) * (
        held / VECTOR_BYTES * rate + side * target.workers * target.run_cycles
    )
    # The gradient compares each window with its maximum.
    patches = receive(target, reads * _CHANNEL_BYTES + 2 * held * gradient, tiles)
    kernel = compute(target, work)
    return patches.feeding(
        kernel.then(rearrange(target, results * math.prod(stride))) if gradient else kernel
    )


def off_chip(target: Target, size: float, bytes_per_second: float, seconds: float) -> float:
    """The cycles of a transfer."""
    return (seconds + size / bytes_per_second) * target.clock_hz


def host_transfer(target: Target, size: int, first: bool = True) -> Kernel:
    """Transfers in one direction are merged, so only the first waits for the host."""
    cycles = off_chip(target, size, target.host_bytes_per_second, target.host_seconds * first)
    return Kernel(Cycles(host=cycles), exchanges=1)
