"""A progress bar for compiling, on terminals."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilegrad_compiler.passes.pipeline import Observer

_STAGES = 20  # about


@contextmanager
def showing_progress(
    name: str, observe: Observer, is_wanted: bool, waits: bool
) -> Iterator[Observer]:
    """Gives an observer that calls `observe` and moves the bar, which `waits` out the trace."""
    if not (is_wanted and sys.stderr and sys.stderr.isatty()):
        yield observe
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar = progress.add_task(f"Compiling {escape(name)}: tracing", total=_STAGES)

    def advance(stage: str, graph: Any) -> None:
        observe(stage, graph)
        progress.update(bar, advance=1, description=f"Compiling {escape(name)}: {stage}")
        if stage == "update":
            progress.start()

    try:
        if not waits:
            progress.start()
        yield advance
    finally:
        if progress.live.is_started:
            progress.stop()
