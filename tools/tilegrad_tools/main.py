"""The `tilegrad` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import tilegrad
from tilegrad_tools import run

COMMANDS = {"run": run}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilegrad", description=tilegrad.__doc__)
    parser.add_argument("--version", action="version", version=tilegrad.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)
    status: int = COMMANDS[options.command].main(options)
    return status
