"""What a `Launch` node does, as plain data. `launching.py` carries it out."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilegrad_compiler.core.symbols import Dim, Symbol, settled
from tilegrad_compiler.core.values import Step, Value

LAUNCH = "Launch"
Size = int | str
"""A symbol is its text."""


class Recipe(NamedTuple):
    kind: str
    operands: Sequence[tuple[str, Sequence[Size]]]
    """The type and shape of each, where the kind needs those."""
    results: Sequence[tuple[str, Sequence[Size]]]
    settings: Mapping[str, Any]
    unknowns: Sequence[str] = ()
    """The sizes in the node's first input, which is on the host."""

    @staticmethod
    def of(
        kind: str, operands: Sequence[Value], results: Sequence[Value], settings: Mapping[str, Any]
    ) -> Recipe:
        types = (
            [(x.dtype.name, [*map(stated, x.shape)]) for x in xs] for xs in (operands, results)
        )
        return Recipe(kind, next(types), next(types), settings)

    @staticmethod
    def calling(step: Step) -> Recipe:
        operands = list(filter(None, step.inputs))
        settings = {k: x for k, x in step.attributes.items() if k not in ("to", "shape")}
        return Recipe.of(step.operator.name, operands, step.outputs, settings)

    def sizes(self) -> list[str]:
        """The symbols in it."""
        lists = [shape for _, shape in (*self.operands, *self.results)]
        lists += [sizes for _, sizes, _ in self.settings.get("parts", ())]
        lists += [self.settings.get("extents", ())]
        return [size for sizes in lists for size in sizes if isinstance(size, str)]

    def to_text(self) -> str:
        return json.dumps(self, default=int)

    @staticmethod
    def from_text(text: bytes) -> Recipe:
        return Recipe(*json.loads(text))


def stated(dim: Dim) -> Size:
    return dim.text if isinstance(dim := settled(dim), Symbol) else int(dim)
