"""The operators that Graphcore's programs build in C++, and that have a plain meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegrad.frontends import library_of


def _copy(x: Any, **layout: object) -> Any:
    return x.clone()


PLAIN: dict[tuple[str, str], Callable[..., Any]] = {
    ("ai.graphcore", "CopyTensor"): _copy,
    ("ai.graphcore", "RemapCE"): _copy,
    ("custom.ops", "LeakyRelu"): lambda x, alpha=0.01: library_of(x).where(x > 0, x, x * alpha),
    ("poptorch.custom_ops", "FastGatherLastDim"): lambda x, index, axis=-1: x.gather(
        axis, index.long()
    ),
}
