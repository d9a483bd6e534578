"""Runs a PopTorch or PopXL script, unedited, on tilegrad."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from tilegrad.poptorch import sdk

SDK = Path(sdk.__file__).parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m"
    )
    parser.add_argument("script", help="the script, or with -m the module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def sdk_environment() -> dict[str, str]:
    """The search path is inherited, so child processes find the same stand-ins."""
    paths = [str(SDK), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def main(options: argparse.Namespace) -> int:
    command = [sys.executable, *["-m"] * options.is_module, options.script, *options.arguments]
    os.execve(sys.executable, command, sdk_environment())
