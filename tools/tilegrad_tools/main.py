"""The `tilegrad` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import tilegrad
from tilegrad_tools import estimate, ops, run, runtime, train

COMMANDS = {"train": train, "estimate": estimate, "ops": ops, "run": run, "runtime": runtime}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tilegrad", description=tilegrad.__doc__)
    parser.add_argument("--version", action="version", version=tilegrad.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    ours, passed_on = list(sys.argv[1:] if arguments is None else arguments), list[str]()
    if ours[:1] == ["estimate"]:
        ours, passed_on = estimate.split(ours)
    options = parser.parse_args(ours, argparse.Namespace(arguments=passed_on))
    if isinstance(sys.stdout, io.TextIOWrapper) and options.command != "run":
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not be in the locale
    try:
        status: int = COMMANDS[options.command].main(options)
    except (tilegrad.Error, MemoryError) as error:
        print(f"tilegrad {options.command}: {_one_line(error)}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status


def _one_line(error: tilegrad.Error | MemoryError) -> str:
    if isinstance(error, MemoryError):
        return f"There is not enough memory. {error}".strip()
    is_our_line = error.location.startswith(str(Path(__file__).parent))  # as of the loss
    return " ".join((error.message if is_our_line else str(error)).split())
