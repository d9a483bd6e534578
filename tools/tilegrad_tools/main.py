"""The `tilegrad` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import tilegrad
from tilegrad_tools import estimate, ops, run, train

COMMANDS = {"train": train, "estimate": estimate, "ops": ops, "run": run}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilegrad", description=tilegrad.__doc__)
    parser.add_argument("--version", action="version", version=tilegrad.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)
    try:
        status: int = COMMANDS[options.command].main(options)
    except (tilegrad.Error, MemoryError) as error:
        cause = f"There is not enough memory. {error}" if isinstance(error, MemoryError) else error
        print(f"tilegrad {options.command}: {' '.join(str(cause).split())}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
