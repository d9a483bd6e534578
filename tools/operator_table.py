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
singular value decompositions, and Bessel functions.
[Models](models.md#adding-an-operator) shows how to add one from Python.

## Free sizes

An operator asks about a free size only what its meaning depends on, such as whether a slice's bound
lies inside the axis, a kernel fits, or a squeezed axis is 1. The answer is guarded. These ask more:

| Operators | Need a program for each |
|---|---|
| `unbind`, `split` by one size | Number of results |
| `cumprod`, `cummax`, `cummin`, `logcumsumexp`, `mode` | Power of two that the axis reaches |
| Convolution and pooling | Kernel, stride and padding. A pooling kernel may be the whole plane |
| `fractional_max_pool2d`, `fractional_max_pool3d` | Size of the plane |
| `arange` with a bound or a step that is no multiple of 1/1024 | Bound |
| Solvers, determinants and Cholesky's factor | Order, if that comes from the data |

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
