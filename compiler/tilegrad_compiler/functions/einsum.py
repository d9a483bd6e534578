"""Einstein summation, as batched matrix products from left to right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilegrad_compiler.core.shapes import Dim, agree, broadcast, numel
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.functions.linear import matmul
from tilegrad_compiler.functions.promotion import promoted
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.windows import diagonal
from tilegrad_compiler.operators.table import require


class _Term(NamedTuple):
    value: Value
    labels: str

    def arranged(self, *groups: str) -> Value:
        """One axis for each group of labels."""
        moved = self.value.permute(*map(self.labels.index, "".join(groups)))
        return moved.reshape(*(numel(self.sizes(group)) for group in groups))

    def sizes(self, labels: str) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def keeping(self, wanted: str) -> _Term:
        summed = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        labels = "".join(label for label in self.labels if label in wanted)
        return _Term(self.value.sum(summed, keepdims=False), labels)


def _dots(count: int) -> str:
    """Labels for the axes under an ellipsis, which align at the right."""
    return "".join(chr(0x100 + i) for i in reversed(range(count)))


def _term(x: Value, subscripts: str) -> _Term:
    labels = subscripts.replace("...", _dots(x.ndim - len(subscripts) + 3))
    require(len(labels) == x.ndim and "." not in labels, f"'{subscripts}' does not fit {x}.")
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            require(agree(x.shape[first], x.shape[last]), f"The sizes of '{label}' in {x} differ.")
            x = diagonal(x, 0, first, last)
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return _Term(x, labels)


def _product(a: _Term, b: _Term, wanted: str) -> _Term:
    a, b = a.keeping(wanted + b.labels), b.keeping(wanted + a.labels)
    shared = "".join(label for label in a.labels if label in b.labels)
    batch = "".join(label for label in shared if label in wanted)
    inner = "".join(label for label in shared if label not in wanted)
    left, right = ("".join(label for label in t.labels if label not in shared) for t in (a, b))
    product = matmul(a.arranged(batch, left, inner), b.arranged(batch, inner, right))
    return _Term(product.reshape(*a.sizes(batch + left), *b.sizes(right)), batch + left + right)


@function()
def einsum(equation: str, tensors: Sequence[Value], path: Sequence[int] | None = None) -> Value:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    require(sources.count(",") + 1 == len(tensors), f"'{equation}' needs one term per operand.")
    terms = list(map(_term, promoted(*tensors), sources.split(",")))
    sizes: dict[str, Dim] = {label: 1 for term in terms for label in term.labels}
    for term in terms:
        so_far = tuple(sizes[label] for label in term.labels)
        sizes |= zip(term.labels, broadcast(so_far, term.value.shape), strict=True)
    terms = [_Term(t.value.expand(*map(sizes.__getitem__, t.labels)), t.labels) for t in terms]
    if not arrow:
        target = "..." + "".join(sorted(k for k in sizes if sources.count(k) == 1))
    target = target.replace("...", _dots(sum(not label.isascii() for label in sizes)))
    require(
        len(set(target) & sizes.keys()) == len(target), f"The result of '{equation}' is invalid."
    )
    result = terms[0]
    for i, term in enumerate(terms[1:], 2):
        result = _product(result, term, target + "".join(t.labels for t in terms[i:]))
    return result.keeping(target).arranged(*target)
