"""What large programs call around their graphs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilegrad.logs import logger
from tilegrad.xl.ir import Ir


@contextmanager
def timer(title: str) -> Iterator[None]:
    """Logs how long the block took."""
    start = time.perf_counter()
    yield
    logger.info("%s took %.2f s", title, time.perf_counter() - start)


def set_available_memory_proportion_by_ipu(ir: Ir, proportions: Sequence[float]) -> None:
    """Each IPU's share of memory for the scratch space of one operation, in estimates."""
    ir._proportions = dict(enumerate(proportions))
