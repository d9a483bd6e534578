"""A progress bar for compiling, on terminals."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilegrad_compiler.passes.pipeline import Observer

_STAGES = 20  # about


@contextmanager
def showing_progress(name: str, observe: Observer, is_wanted: bool) -> Iterator[Observer]:
    """Gives an observer that calls `observe` and moves the bar."""
    if not (is_wanted and sys.stderr and sys.stderr.isatty()):
        yield observe
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task(f"Compiling {escape(name)}: tracing", total=_STAGES)

        def advance(stage: str, graph: Any) -> None:
            observe(stage, graph)
            progress.update(bar, advance=1, description=f"Compiling {escape(name)}: {stage}")

        yield advance
