"""A step's graph, with what a runtime must know to feed it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.training.step import Keeping, TracedStep

NEXT = ".next"
"""The output `X.next` is the value of the input `X` for the next step."""


class HostTensor(NamedTuple):
    name: str
    """Among the step's state, as are the names below."""


class OptimizerState(NamedTuple):
    weight: str
    key: str


class Hyperparameter(NamedTuple):
    name: str


class RandomState(NamedTuple):
    pass


class OwnState(NamedTuple):
    """State that no object of the user's has a place for, such as an automatic loss scale."""

    initial: NDArray


class ReplicaCopies(NamedTuple):
    """The other replicas' values of a buffer. They start as the host's."""

    buffer: str
    copies: int


Slot = HostTensor | OptimizerState | Hyperparameter | RandomState | OwnState | ReplicaCopies


class Output(NamedTuple):
    """The graph gives it with axes for the kept micro-batches in front, if there are several."""

    keeping: Keeping
    like: Value
    """Its type in one micro-batch."""


@dataclass
class Program:
    """One weight update, or one iteration of inference, which a call repeats."""

    graph: ir.Graph
    arguments: list[str] = field(default_factory=list)
    """The input for each tensor of the call."""
    state: dict[str, Slot] = field(default_factory=dict)
    """Every other input, and where its value lives."""
    outputs: dict[str, Output] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    """With several iterations: for an output, the input that takes its value from the last one."""
    iterations: int = 1
    step: TracedStep | None = None
    """What it was assembled from, if it was traced."""
    micro_batch: Callable[[], Program] | None = None
    """Makes the program of one micro-batch on one replica, if this one is more."""
    exchanged: str = ""
    """What it exchanges with other processes, which they must agree on."""
