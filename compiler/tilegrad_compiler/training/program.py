"""A step's graph, with what a runtime must know to feed it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from tilegrad_compiler.capture.attributes import AttributeRead
from tilegrad_compiler.capture.trees import Tree

NEXT = ".next"
"""The output `X.next` is the value of the input `X` for the next step."""


class HostTensor(NamedTuple):
    tensor: Any


class OptimizerState(NamedTuple):
    parameter: Any
    key: str


class Hyperparameter(NamedTuple):
    group: int
    position: int


class RandomState(NamedTuple):
    pass


Slot = HostTensor | OptimizerState | Hyperparameter | RandomState


class LossPlace(NamedTuple):
    """Which of the returned tensors the loss is, or else which of the loss functions' results."""

    is_result: bool
    position: int


@dataclass
class Program:
    graph: ir.Graph
    arguments: list[str] = field(default_factory=list)
    """The input for each tensor of the call."""
    state: dict[str, Slot] = field(default_factory=dict)
    """Every other input, and where its value lives."""
    results: list[str] = field(default_factory=list)
    """The output for each tensor that `forward` returns."""
    result_tree: Tree = None
    loss_place: LossPlace | None = None
    written_arguments: dict[int, str] = field(default_factory=dict)
    """The output for each tensor of the call that `forward` changes in place."""
    reads_strides: bool = False
    """Whether it is right only for tensors that lie in storage as new ones do."""
    reads: list[AttributeRead] = field(default_factory=list)
