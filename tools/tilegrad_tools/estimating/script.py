"""The programs of a PopTorch or PopXL script, which runs without computing any of them."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    chdir,
    contextmanager,
    nullcontext,
    redirect_stdout,
)
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import tilegrad
from tilegrad.backends.rehearsal import Finished, Rehearsal
from tilegrad_compiler.files import accessing
from tilegrad_tools.run import SDK, sdk_environment

_EXECUTOR = "tilegrad.poptorch.executor:PoplarExecutor"
_WRITERS = [
    ("torch", "save", "f"),
    ("safetensors.torch", "save_file", "filename"),
    ("tilegrad.xl.addons:TaskSession", "save_checkpoint", "checkpoint_dir"),
    (_EXECUTOR, "save", "filename"),
    *(
        (_EXECUTOR, name, "path")
        for name in ("saveCheckpoint", "exportOnnx", "exportTrainingGraph")
    ),
]
_READERS = [
    ("torch", "load", "f"),
    ("safetensors.torch", "load_file", "filename"),
    ("tilegrad.xl.addons:TaskSession", "load_checkpoint", "checkpoint_dir"),
    (_EXECUTOR, "loadExecutable", "filename"),
    (_EXECUTOR, "loadCheckpoint", "path"),
]


def reports_of(
    script: Path, arguments: Sequence[str], target: str | None, most: int | None
) -> list[tilegrad.Report]:
    """What the script prints goes to the standard error."""
    with accessing("read", script):
        script.open("rb").close()
    rehearsal = Rehearsal(tilegrad.Target.load(target) if target else None, most)
    with (
        patch.object(Rehearsal, "current", rehearsal),
        patch.object(sys, "argv", [str(script), *arguments]),
        patch.object(sys, "path", [str(script.resolve().parent), str(SDK), *sys.path]),
        patch.dict(os.environ, sdk_environment()),
        _keeping_checkpoints(rehearsal),
        _with_short_epochs(rehearsal),
        redirect_stdout(sys.stderr),
        chdir(Path.cwd()),
    ):
        cause = _run(script, rehearsal)
    if not rehearsal.reports:
        raise tilegrad.Error(f"{script} compiled no program{f': {cause}' * bool(cause)}.")
    if cause and not rehearsal.calls:  # so our results are not to blame
        raise tilegrad.Error(f"{script} did not finish: {cause}.")
    if cause:
        print(f"Any later programs of {script} are left out: {cause}.", file=sys.stderr)
    return rehearsal.reports


def _run(script: Path, rehearsal: Rehearsal) -> str:
    """Says why the script ended early, if it did."""
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Finished as end:
        return str(end)
    except SystemExit as end:
        return f"it exited with {end.code!r}" if end.code else ""
    except tilegrad.Error:
        raise
    except Exception as error:
        traceback.print_exc()
        return f"it raised {type(error).__name__}" + ", with ones for results" * bool(
            rehearsal.calls
        )
    return ""


@contextmanager
def _with_short_epochs(rehearsal: Rehearsal) -> Iterator[None]:
    """An epoch ends once it has fed two calls. A loader that feeds none gives all its batches."""

    def shortened(iterate: Callable[[Any], Any]) -> Callable[[Any], Iterator[Any]]:
        def batches(loader: Any) -> Iterator[Any]:
            fed = 0
            for batch in iterate(loader):
                before = rehearsal.calls, len(rehearsal.reports)
                yield batch
                if (fed := fed + (before != (rehearsal.calls, len(rehearsal.reports)))) == 2:
                    return

        return batches

    with _wrapped("tilegrad:DataLoader", "__iter__", shortened):
        yield


@contextmanager
def _keeping_checkpoints(rehearsal: Rehearsal) -> Iterator[None]:
    """Nothing is trained, so what is saved after the first compile goes to a temporary folder."""
    diverted: dict[Path, Path] = {}

    def diverting(function: Callable[..., Any], key: str, writes: bool) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature(function).bind(*args, **kwargs)
            if rehearsal.reports and isinstance(bound.arguments[key], str | os.PathLike):
                path = Path(bound.arguments[key]).resolve()
                if writes:
                    diverted.setdefault(path, Path(folder, f"{len(diverted)}{path.suffix}"))
                bound.arguments[key] = str(diverted.get(path, path))
            return function(*bound.args, **bound.kwargs)

        return call

    with TemporaryDirectory() as folder, ExitStack() as stack:
        for owner, name, key in (*_WRITERS, *_READERS):
            wrap = partial(diverting, key=key, writes=(owner, name, key) in _WRITERS)
            stack.enter_context(_wrapped(owner, name, wrap))
        yield


def _wrapped(owner: str, name: str, wrap: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    try:
        holder = resolve_name(owner)
    except ImportError:  # a PopXL script needs no PyTorch
        return nullcontext()
    return patch.object(holder, name, wrap(getattr(holder, name)))
