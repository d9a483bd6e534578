"""Joins bodies into one kernel, in which each has its share of the blocks.

Its one parameter is a row of words: where each share ends, and then the arguments of each.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from tilegrad.backends.cuda.generating.bodies import Body
from tilegrad.backends.cuda.recipes import Recipe, stated
from tilegrad_compiler.core.values import Value

Key = TypeVar("Key")
_MOST_WORDS = 500  # parameters may take 4 KiB
_MOST_TEXT = 30_000  # characters, to keep compiling quick


class Kernel(NamedTuple):
    source: str
    threads: int
    bodies: Sequence[Body]

    @property
    def pointers(self) -> list[Value]:
        return [x for body in self.bodies for x in body.pointers]

    def recipe(self, operands: Sequence[Value], results: Sequence[Value]) -> Recipe:
        numbers = {x: i for i, x in enumerate((*operands, *results))}
        parts = [
            (self.threads // x.lanes, [stated(x.rows), *x.sizes], [numbers[p] for p in x.pointers])
            for x in self.bodies
        ]
        extents = [stated(size) for body in self.bodies for size in body.extents]
        largest = max((size for size in extents if isinstance(size, int)), default=0)
        free = dict.fromkeys(size for size in extents if not isinstance(size, int))
        settings = {"source": self.source, "threads": self.threads, "parts": parts}
        return Recipe.of("Generated", (), results, settings | {"extents": [largest, *free]})


def batches_of(bodies: Mapping[Key, Body]) -> Iterator[list[Key]]:
    """Bodies with the same text share their code."""
    batch, texts, words = list[Key](), set[str](), 0
    for key, body in sorted(bodies.items(), key=lambda pair: pair[1].text):
        is_long = body.text not in texts and sum(map(len, texts)) > _MOST_TEXT
        if batch and (is_long or words + 1 + _words_of(body) > _MOST_WORDS):
            yield batch
            batch, texts, words = [], set(), 0
        batch.append(key)
        texts.add(body.text)
        words += 1 + _words_of(body)
    yield batch


def _words_of(body: Body) -> int:
    return 1 + len(body.sizes) + len(body.pointers)


def kernel_of(bodies: Sequence[Body]) -> Kernel:
    threads, count = max(body.threads for body in bodies), len(bodies)
    functions, calls, first, offset = [], [], 0, count
    for i, (text, run) in enumerate(groupby(bodies, lambda body: body.text)):
        alike = list(run)
        words, end = _words_of(alike[0]), first + len(alike)
        start = f"{offset} + (part - {first}) * {words}" if alike[1:] else str(offset)
        arguments = ", ".join(f"words.at[{start} + {k}]" for k in range(words))
        functions.append(f"DEVICE void body{i}{text}")
        calls.append(f"if (part < {end}) return body{i}(block, {arguments});")
        first, offset = end, offset + words * len(alike)
    lines = [
        *functions,
        f"KERNEL({threads}, {offset}) {{",
        f"const auto [part, block] = share_of<{count}>(words.at);",
        *calls,
        "}",
    ]
    return Kernel("\n".join(lines), threads, bodies)
