"""Real 8x8 handwritten digits (Alpaydin and Kaynak, UCI), as scikit-learn ships them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Split(NamedTuple):
    images: NDArray[Any]
    labels: NDArray[Any]


def load() -> tuple[Split, Split]:
    """Four fifths for training, and one fifth held out."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    labels = digits.target.astype(np.int64)
    parts = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    return Split(*parts[0::2]), Split(*parts[1::2])
