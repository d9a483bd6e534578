"""What the subcommands' arguments share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tilegrad

if TYPE_CHECKING:
    from tilegrad import eager

OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD", "rmsprop": "RMSprop"}


def number(kind: type, least: float, below: float = float("inf")) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) < below:
            limit = f" and below {below}" if below < float("inf") else ""
            raise argparse.ArgumentTypeError(f"{text} is not at least {least}{limit}")
        return value

    parse.__name__ = kind.__name__  # for argparse's complaints
    return parse


def add_freezing(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--freeze",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave the weights or layers with such names alone, as 'encoder.*'; may be repeated",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="train no weights or layers but these; may be repeated",
    )


def optimizer_for(
    model: eager.nn.OnnxModule,
    name: str,
    frozen: Sequence[str],
    only: Sequence[str],
    **settings: float,
) -> eager.optim.Optimizer:
    weights = dict(model.named_parameters())
    others = weights.keys() - model.matching(*only) if only else set()
    for key in others.union(model.matching(*frozen)):
        weights[key].requires_grad = False
    if not (trainable := [weight for weight in weights.values() if weight.requires_grad]):
        raise tilegrad.Error("No weight is left to train. `tilegrad ops` shows what can be.")
    kind: type[eager.optim.Optimizer] = getattr(tilegrad.eager.optim, OPTIMIZERS[name])
    return kind(trainable, **settings)  # type: ignore[arg-type]
