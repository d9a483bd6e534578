"""Marks that divide a model into blocks. They do nothing in eager code."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ContextDecorator
from dataclasses import dataclass
from typing import Any, Self

from tilegrad.frontends import frontend_of, loaded_frontends
from tilegrad.poptorch.in_forward.context import current_trace
from tilegrad_compiler.errors import Error


class Block(ContextDecorator):
    """What runs inside `with Block(...)` is one block. Equal ids are the same block."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self.user_id, self.ipu_id = user_id, ipu_id

    def __enter__(self) -> Self:
        Block.start(self.user_id, self.ipu_id)
        return self

    def __exit__(self, *_: object) -> None:
        if trace := current_trace.get():
            trace.placement = None

    @staticmethod
    def useAutoId() -> None:
        """Counts the blocks without an id from "0" again."""
        if trace := current_trace.get():
            trace.automatic_ids = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Opens a block that lasts until the next one."""
        if trace := current_trace.get():
            block = str(trace.automatic_ids) if user_id is None else user_id
            trace.automatic_ids += user_id is None
            if block not in trace.blocks:
                strategy = trace.options.execution_strategy
                trace.blocks[block] = strategy.place(block, ipu_id, len(trace.blocks))
            trace.placement = trace.blocks[block]


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Block:
    """A decorator that makes each call of a function a block."""
    return Block(user_id, ipu_id)


@dataclass
class BlockMark:
    """The forward pre-hook that `BeginBlock` puts on a module."""

    user_id: str | None
    ipu_id: int | None

    def __call__(self, module: Any, inputs: Any) -> None:
        Block.start(self.user_id, self.ipu_id)


def marks_of(module: Any) -> dict[Any, BlockMark]:
    """A module's own marks, by their keys among its hooks."""
    return {k: hook for k, hook in module._forward_pre_hooks.items() if isinstance(hook, BlockMark)}


def BeginBlock(layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None) -> Any:
    """Marks a module in place: a block begins at each call of it, and lasts until the next mark."""
    if not hasattr(layer_to_call, "_forward_pre_hooks"):
        layer_to_call = _as_module(layer_to_call)
    if marks_of(layer_to_call):
        raise Error(
            "The module has already been assigned to a block. Call removeBlocks on it first."
        )
    register = layer_to_call.register_forward_pre_hook
    order = {"prepend": True} if "prepend" in inspect.signature(register).parameters else {}
    register(BlockMark(user_id, ipu_id), **order)
    return layer_to_call


def _as_module(function: Callable[..., Any]) -> Any:
    if not callable(function) or not (frontends := loaded_frontends()):
        raise Error(f"BeginBlock takes a module or a function, not {type(function).__name__}.")
    module = frontends[0].library.nn.Module()
    module.forward = function
    return module


def removeBlocks(module: Any) -> None:
    """Takes the marks of `BeginBlock` off a module and all below it."""
    frontend_of(module)
    for part in module.modules():
        for key in marks_of(part):
            del part._forward_pre_hooks[key]


def repr_with_blocks(model: Any) -> str:
    """The module tree, with the marks before the modules' names."""
    marked = {part: mark for part in model.modules() for mark in marks_of(part).values()}
    for part, mark in marked.items():
        name = f"BeginBlock(user_id={mark.user_id}, ipu_id={mark.ipu_id}) {type(part).__name__}"
        vars(part)["_get_name"] = name.__str__
    try:
        return repr(model)
    finally:
        for part in marked:
            del vars(part)["_get_name"]
