"""Prints docs/operators.md from the tables in the code. `make format` saves it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from textwrap import fill

from tilegrad.backends.cpu.fusion import INSTRUCTIONS
from tilegrad.backends.cpu.native import NATIVE
from tilegrad_compiler.core.values import OPERATORS
from tilegrad_compiler.functions.registry import FAMILIES
from tilegrad_compiler.operators.updates import UPDATES

PAGE = """\
# Supported operators

`tools/operator_table.py` generates this page.

## PyTorch

tilegrad lowers these ATen operators itself, with their in-place and `out=` forms. Each has a
gradient wherever PyTorch's has one.

| Family | Operators |
|---|---|
{functions}

Any other operator works if PyTorch can decompose it into these, which covers most of `torch` and
`torch.nn`. What is left is refused by name: complex numbers and so FFTs, the eigenvalue, QR, LU and
singular value decompositions, Bessel functions, and results whose size depends on the data.
[Models](models.md#adding-an-operator) shows how to add one from Python.

## The graph

A star marks those that have a native CPU kernel. Standard ONNX operators:

{standard}

tilegrad's own operators:

{own}"""


def listed(names: Iterable[str]) -> str:
    return ", ".join(
        f"`{name}`" + "\\*" * (name in {*NATIVE, *INSTRUCTIONS, *UPDATES}) for name in sorted(names)
    )


def page() -> str:
    families = defaultdict(set)
    for name, family in FAMILIES.items():
        families[family.replace("_", " ").capitalize()].add(name.partition(".")[0])
    rows = (f"| {family} | {listed(names)} |" for family, names in sorted(families.items()))
    standard = {name for name, operator in OPERATORS.items() if operator.is_standard}
    return PAGE.format(
        functions="\n".join(rows),
        standard=fill(listed(standard), 100),
        own=fill(listed(OPERATORS.keys() - standard), 100),
    )


if __name__ == "__main__":
    print(page())
