"""Chooses the loss from what the output and the targets are, and puts the targets in its form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilegrad import Error
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_tools.training.data import Column
from tilegrad_tools.training.prediction import Prediction

PADDING = -100
_ASKED = 256  # samples
CROSS_ENTROPY, BINARY = "cross-entropy", "binary-cross-entropy"


class Task(NamedTuple):
    loss: str
    prediction: Prediction
    axis: int | None = None
    """That of the classes in the output, if a sample or position belongs to one of them."""
    classes: Sequence[Any] = ()
    """The label of each, unless that is its number."""

    @property
    def class_count(self) -> int:
        return self.prediction.shape[self.axis - 1] if self.axis else 2

    def encoded(self, column: Column) -> NDArray:
        """The numbers of classes, or floats in the output's shape."""
        x, shape = column.values, self.prediction.shape
        if x.dtype.kind == "f":
            column.refuse(
                ~np.isfinite(x), "which cannot be trained on. Fill it in, or remove the sample"
            )
        if self.axis and not _is_like(x, shape):
            rest = shape[: self.axis - 1] + shape[self.axis :]
            if not _is_like(x, rest):
                raise _misfit(self.loss, self.prediction, x)
            return self._numbers(column).reshape(len(x), *rest)
        if not _is_like(x, shape):
            raise _misfit(self.loss, self.prediction, x)
        if self.classes and not self.axis:
            x = self._numbers(column)
        elif x.dtype.kind in "US":
            column.refuse(np.ones(x.shape, bool), f"but for {self.loss} it must hold numbers")
        elif self.loss in (BINARY, CROSS_ENTROPY):
            is_padding = (x == PADDING) & (self.loss == BINARY)
            column.refuse(
                ((x < 0) | (x > 1)) & ~is_padding, f"but {self.loss} needs targets from 0 to 1"
            )
        return x.astype(np.float64).reshape(len(x), *shape)

    def _numbers(self, column: Column) -> NDArray:
        x, count = column.values, self.class_count
        are_words = any(isinstance(k, str) and not k.lstrip("-").isdecimal() for k in self.classes)
        if self.classes and (_is_text(x) or not are_words):
            numbers = {_key(label): i for i, label in enumerate(self.classes)}
            exact = {label: i for i, label in enumerate(self.classes)}
            labels, where = np.unique(x, return_inverse=True)
            found = [exact.get(k, numbers.get(_key(k), -1)) for k in labels.tolist()]
            x = np.array(found, np.int64)[where].reshape(x.shape)
            column.refuse(x < 0, f"which is none of the classes {_some(self.classes)}")
            return x
        x = x.astype(np.float64)
        column.refuse(x % 1 != 0, "but a class's number must be whole")
        column.refuse(
            ((x < 0) | (x >= count)) & (x != PADDING),
            f"and that label is out of range: the model's {count} classes are 0 to {count - 1}",
        )
        return x.astype(np.int64)


def chosen(
    loss: str | None,
    prediction: Prediction,
    column: Column,
    known: Sequence[Any],
    answers: Callable[[NDArray], NDArray],
) -> Task:
    """`known` are the file's labels for its classes, and `answers` gives its output for rows."""
    x, shape, kind = column.values, prediction.shape, prediction.kind
    if loss in ("mse", "l1"):
        return Task(loss, prediction)
    if not _is_like(x, shape):  # a label for each sample or position
        axes = [prediction.axis] if prediction.axis else _class_axes(len(shape))
        axis = next((a for a in axes if _is_like(x, shape[: a - 1] + shape[a:])), None)
        if axis is None:
            raise _misfit(loss or "chosen", prediction, x)
        loss = loss or (BINARY if kind == "probabilities" else CROSS_ENTROPY)
        classes = _classes(column, known, count := shape[axis - 1])
        if 0 < len(classes) < count:
            rows = np.random.default_rng(0).permutation(len(x))[:_ASKED]
            own = Task(loss, prediction, axis, classes).encoded(column)[rows]
            classes = _placed(classes, count, own, answers(rows).argmax(axis))
        return Task(loss, prediction, axis, classes)
    if math.prod(shape) == 1 and loss == CROSS_ENTROPY:
        raise Error(
            f"The output '{prediction.name}' has one number for each sample, and cross-entropy "
            "needs one for each class. Use --loss binary-cross-entropy, or mse."
        )
    if _is_text(x):
        return Task(BINARY, prediction, None, _classes(column, known, 2))
    rows = x.reshape(len(x), *shape)
    is_share = bool(rows.min() >= 0 and rows.max() <= 1)
    axes = [prediction.axis] if prediction.axis else _class_axes(len(shape))
    whole = (a for a in axes if rows.shape[a] > 1 and np.allclose(rows.sum(a), 1, atol=1e-2))
    axis = next(whole, None) if is_share else None
    is_yes_or_no = bool(np.isin(rows, (0, 1, PADDING)).all() and np.ptp(rows.astype(float)))
    if loss is None and kind == "distribution":
        loss = CROSS_ENTROPY if axis else BINARY if is_share else "mse"
    elif loss is None and kind == "probabilities":
        loss = BINARY if is_share or is_yes_or_no or x.dtype.kind != "f" else "mse"
    elif loss is None and axis:
        loss = CROSS_ENTROPY
    elif loss is None:  # many floats of 0 and 1 may be an image to match
        is_binary = is_yes_or_no and (x.dtype.kind != "f" or math.prod(shape) == 1)
        loss = BINARY if is_binary else "mse"
    if loss == CROSS_ENTROPY:
        return Task(loss, prediction, axis or axes[0])
    return Task(loss, prediction, axis if loss == BINARY else None)


def _class_axes(rank: int) -> list[int]:
    """Sequences have their classes last, and images first, unless the targets' shape differs."""
    return [] if not rank else [1, rank] if rank > 2 else [rank, 1]


def _is_like(x: NDArray, shape: Sequence[int]) -> bool:
    return [n for n in x.shape[1:] if n != 1] == [n for n in shape if n != 1]


def _is_text(x: NDArray) -> bool:
    return x.dtype.kind in "US"


def _key(label: Any) -> str:
    """Labels that differ only as people's typing does are one."""
    label = label.decode(errors="replace") if isinstance(label, bytes) else label
    label = int(label) if not isinstance(label, str) and label % 1 == 0 else label
    return " ".join(str(label).split()).casefold()


def _classes(column: Column, known: Sequence[Any], count: int) -> Sequence[Any]:
    """Names that the file lacks are numbered in sorted order."""
    x = column.values
    if len(known) == count and list(known) != list(range(count)):
        return known
    if not _is_text(x):
        return ()
    found = [
        k.decode(errors="replace") if isinstance(k, bytes) else k for k in np.unique(x).tolist()
    ]
    names = sorted({_key(k): k.strip() for k in reversed(found)}.values(), key=_key)
    if all(name.isdecimal() and int(name) < count for name in names):
        return [str(i) for i in range(count)]
    if len(names) == 1:
        raise Error(
            f"'{column.name}' has the one class {names[0]!r}. It must hold numbers, or several."
        )
    if len(names) > count:
        raise Error(
            f"'{column.name}' has {len(names)} classes, {_some(names)}, but the model has {count}. "
            f"Give it a new last layer with --head {len(names)}."
        )
    return names


def _placed(names: Sequence[str], count: int, labels: NDArray, answers: NDArray) -> list[str]:
    """Fewer names than classes keep their order, and take the classes that agree with them most."""
    agreement = np.zeros((len(names), count))
    np.add.at(agreement, (labels.ravel(), answers.ravel()), 1)
    agreement[1:, 0] = -np.inf
    for i in range(1, len(names)):  # the best total with this name in each class
        agreement[i, 1:] += np.maximum.accumulate(agreement[i - 1])[:-1]
    placed = [f"(class {i})" for i in range(count)]
    for i in reversed(range(len(names))):
        count = int(agreement[i, :count].argmax())
        placed[count] = names[i]
    return placed


def _some(labels: Sequence[Any]) -> str:
    return ", ".join(map(repr, labels[:10])) + ", …" * (len(labels) > 10)


def _misfit(loss: str, prediction: Prediction, x: NDArray) -> Error:
    return Error(
        f"The {loss} loss cannot compare the output '{prediction.name}', which is "
        f"{list(prediction.shape)} for each sample, with targets of {list(x.shape[1:])}. "
        "If the model gives embeddings, add --head."
    )
