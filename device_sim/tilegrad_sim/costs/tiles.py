"""Kernels other than products, from sizes alone. The vendor's estimators give the figures."""

from __future__ import annotations

import math

from tilegrad_sim.costs.kernel import Cycles, Kernel, divide_up
from tilegrad_sim.targets.target import Target

VECTOR_BYTES = 8
_LEAST_BYTES = 128  # a tensor is not spread more thinly than this
_WIDEST_REDUCTION = 32
_OUTPUT_CYCLES = 10  # to finish one result of a reduction
_INDEX_CYCLES = 19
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
    return Kernel(cycles, math.ceil(size), tiles, exchanges=1)


def rearrange(target: Target, size: int, turned: bool = False) -> Kernel:
    """Copies a tensor into another layout. If `turned`, its innermost axis changes too."""
    tiles = spread(target, size)
    held = share(size, tiles)
    rate = target.transpose_bytes_per_cycle if turned else target.copy_bytes_per_cycle
    return receive(target, held, tiles).then(compute(target, held / rate))


def elementwise(target: Target, elements: int, tiles: int, rate: float) -> Kernel:
    """`rate` is in cycles per element."""
    return compute(target, divide_up(elements, tiles) * rate)


def distinct(elements: int, of: int, tiles: int) -> int:
    """How many of a small tensor's elements meet one tile's block of a large one of size `of`."""
    held = divide_up(of, tiles)
    return min(elements, max(math.isqrt(held), divide_up(elements, tiles)))


def reduction(target: Target, elements: int, results: int, width: int, rate: float = 0) -> Kernel:
    """Each tile reduces what it holds. Then float32 partial results meet, in one or two stages."""
    tiles = spread(target, elements * width)
    held, partials = divide_up(elements, tiles), distinct(results, elements, tiles)
    work = held * (rate + width / target.reduction_bytes_per_cycle) + partials * _OUTPUT_CYCLES
    kernel, sharers = compute(target, work), tiles * partials // max(results, 1)
    while sharers > 1:
        met = min(sharers, _WIDEST_REDUCTION)
        size = 4 * max(partials, met * 2)
        add = compute(target, size / target.reduction_bytes_per_cycle + met * _OUTPUT_CYCLES)
        kernel, sharers = kernel.then(receive(target, size, tiles)).then(add), sharers // met
    return kernel


def lookup(target: Target, rows: int, row_bytes: int, indices: int) -> Kernel:
    """Reads or adds to rows of a table. Exchange is static, so every tile scans its indices."""
    columns = max(1, min(target.tiles, row_bytes // 4))
    held, rest = divide_up(row_bytes, columns), target.tiles // columns

    def cost(index_split: int) -> Kernel:
        row_split, scanned = min(rows, rest // index_split), divide_up(indices, index_split)
        tiles = columns * index_split * row_split
        table = divide_up(rows, row_split) * held if index_split > 1 else 0
        scan = compute(target, scanned * (_INDEX_CYCLES + held / 2))
        result = receive(target, scanned * held, tiles)
        kernel = receive(target, 4 * scanned + table, tiles).then(scan).feeding(result)
        return kernel.then(scan) if row_split > 1 else kernel  # to choose among the tiles' answers

    plans = [cost(2**i) for i in range(rest.bit_length())]
    limit = max(target.tile_bytes // 8, min(plan.scratch for plan in plans))
    return min((p for p in plans if p.scratch <= limit), key=lambda p: p.cycles.total)


def pick(target: Target, indices: int, width: int) -> Kernel:
    """Reads or writes single elements, each on the tile that holds its row."""
    tiles = max(1, min(target.tiles, indices))
    held = divide_up(indices, tiles)
    return receive(target, held * (4 + width), tiles).then(compute(target, held * _INDEX_CYCLES))


def pool(target: Target, results: int, operands: int, taps: int, gradient: bool) -> Kernel:
    """Sizes are in bytes. A tile's patch is small, so its border is taken to be as large again."""
    tiles = spread(target, results)
    work = share(results, tiles) / VECTOR_BYTES * taps
    kernel = compute(target, work * (_TAP_GRADIENT_CYCLES if gradient else _TAP_CYCLES))
    patches = receive(target, 2 * share(operands, tiles), tiles)
    into_vectors, back = (rearrange(target, size, turned=True) for size in (operands, results))
    return into_vectors.then(patches).then(kernel).then(back)


def off_chip(target: Target, size: float, bytes_per_second: float, seconds: float) -> float:
    """The cycles of a transfer."""
    return (seconds + size / bytes_per_second) * target.clock_hz


def host_transfer(target: Target, size: int, first: bool = True) -> Kernel:
    """Transfers in one direction are merged, so only the first waits for the host."""
    cycles = off_chip(target, size, target.host_bytes_per_second, target.host_seconds * first)
    return Kernel(Cycles(host=cycles), exchanges=1)
