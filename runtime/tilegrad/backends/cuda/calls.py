"""Turns a node's recipe into a function that launches its kernel, for one set of sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate
from operator import or_

from tilegrad.backends.cuda.device import Device
from tilegrad.backends.cuda.libraries import Geometry, Launch, Typed
from tilegrad.backends.cuda.recipes import Recipe, Size
from tilegrad_compiler.core.dtypes import BY_NAME
from tilegrad_compiler.core.symbols import Symbol, evaluated

_ALIGNMENT = 16  # bytes, which is the most that a thread loads at once
_LARGEST_INT = 2**31 - 2**20  # with room for the threads beyond the end
_parsed = lru_cache(4096)(Symbol.parse)


def usual_source(recipe: Recipe) -> str | None:
    """Of a kernel of ours, for tensors that are aligned and not huge."""
    return _source(recipe, True, False) if recipe.kind in _OWN else None


def _source(recipe: Recipe, is_aligned: bool, is_huge: bool) -> str:
    return (
        f"#define INDEX {'long long' if is_huge else 'int'}\n"
        f"#define ALIGNMENT {_ALIGNMENT if is_aligned else 1}\n"
        f'#include "prelude.cuh"\n{_OWN[recipe.kind](recipe)}\n'
    )


def _recurrence(recipe: Recipe) -> str:
    """A GRU has no cells, and an LSTM one gradient for both shares of the gates."""
    gates, is_forward = recipe.settings["gates"], recipe.kind == "Recurring"
    count, width = 1 + len(recipe.operands) + len(recipe.results), recipe.operands[-1][1][1]
    arguments = [f"words.at[{i}]" for i in range(count)]
    for position in ((5, 9), (7,), (5, 9), ())[2 * is_forward + (gates == 4)]:
        arguments.insert(position, "nullptr")
    return (
        f"constexpr int kGates = {gates}, kWidth = {width};\n"
        f"constexpr bool kReverse = {int(recipe.settings['reverse'])};\n"
        '#include "recurrences.cuh"\n'
        f"KERNEL(kThreads, {count}) {{\n"
        f"{'forward' if is_forward else 'backward'}({', '.join(arguments)});\n}}"
    )


_OWN: dict[str, Callable[[Recipe], str]] = {
    "Generated": lambda recipe: recipe.settings["source"],
    "Recurring": _recurrence,
    "RecurringBack": _recurrence,
}


class Call:
    def __init__(
        self, recipe: Recipe, sizes: Mapping[str, int], device: Device, tf32: tuple[bool, bool]
    ) -> None:
        self._recipe, self._sizes, self._device, self._tf32 = recipe, sizes, device, tf32
        self._operands, self.results = (
            [Typed(dtype, self._numbers(shape)) for dtype, shape in tensors]
            for tensors in (recipe.operands, recipe.results)
        )
        self.launch: Launch = _KINDS[recipe.kind](self)

    def _numbers(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        return tuple(evaluated(_parsed(x), self._sizes) if isinstance(x, str) else x for x in sizes)

    def _kernel(
        self,
        largest: int,
        blocks: int,
        threads: int,
        words: list[int],
        slots: Sequence[tuple[int, int]],
    ) -> Launch:
        """A slot is a place among the words, and the number of the address that goes there."""
        driver, variant = self._device.driver, partial(_source, self._recipe)
        function = lru_cache(2)(lambda x: self._device.function(variant(x, largest > _LARGEST_INT)))

        def launch(addresses: Sequence[int]) -> None:
            for place, number in slots:
                words[place] = addresses[number]
            if blocks:
                is_aligned = not reduce(or_, (words[place] for place, _ in slots)) % _ALIGNMENT
                driver.launch(function(is_aligned), blocks, threads, words)

        return launch

    def _generated(self) -> Launch:
        settings, slots = self._recipe.settings, list[tuple[int, int]]()
        parts = [(n, self._numbers(sizes), pointers) for n, sizes, pointers in settings["parts"]]
        words = list(accumulate(-(-sizes[0] // rows) for rows, sizes, _ in parts))
        for _, sizes, pointers in parts:
            slots += enumerate(pointers, len(words) + len(sizes))
            words += (*sizes, *pointers)
        largest, blocks = max(self._numbers(settings["extents"])), words[len(parts) - 1]
        return self._kernel(largest, blocks, settings["threads"], words, slots)

    def _recurrence(self) -> Launch:
        tensors, (time, batch, _) = (*self._operands, *self.results), self._operands[0].shape
        largest, threads = max(math.prod(x.shape) for x in tensors), max(tensors[1].shape)
        slots = list(enumerate(range(len(tensors)), 1))
        return self._kernel(largest, batch, threads, [time, *[0] * len(tensors)], slots)

    def _product(self) -> Launch:
        (a, b), (y,), settings = self._operands, self.results, self._recipe.settings
        flips = settings["transA"], settings["transB"]
        return self._of_nothing() or self._device.blas.product(a, b, y, flips, self._tf32[0])

    def _convolution(self, name: str) -> Launch:
        tensors, geometry = (*self._operands, *self.results), Geometry(**self._recipe.settings)
        return self._of_nothing() or self._device.dnn.convolution(
            name, tensors, geometry, self._tf32[1]
        )

    def _of_nothing(self) -> Launch | None:
        """The libraries refuse empty operands."""
        if all(all(x.shape) for x in (*self._operands, *self.results)):
            return None
        size = math.prod(self.results[0].shape) * BY_NAME[self.results[0].dtype].itemsize
        return lambda addresses: self._device.driver.clear(addresses[-1], size) if size else None


_KINDS: dict[str, Callable[[Call], Launch]] = {
    "Generated": Call._generated,
    "Recurring": Call._recurrence,
    "RecurringBack": Call._recurrence,
    "Product": Call._product,
    "Convolution": lambda call: call._convolution("Forward"),
    "ConvolutionGradInput": lambda call: call._convolution("BackwardData"),
    "ConvolutionGradWeight": lambda call: call._convolution("BackwardFilter"),
}
