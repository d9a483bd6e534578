"""TorchScript. Its interpreter reaches the dispatch mode, but hides a module's attributes."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.patches import patched
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.coarse import COARSE
from tilegrad_compiler.capture.pytorch.fast_path import KERNELS
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.reading import VALUE_UNKNOWN
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error


class _Attribute(NamedTuple):
    """One that a script reads or assigns, as it was at first."""

    module: Any
    name: str
    first: Any
    likeness: Any
    location: str


def _likeness_of(module: Any, name: str) -> Any:
    def likeness(x: Any) -> Any:
        if isinstance(x, (list, tuple, dict)):  # each read gives a new copy of these
            return list(map(likeness, x.items() if isinstance(x, dict) else x))
        if isinstance(x, Tensor):
            return id(x)
        return likeness(vars(x)) if hasattr(x, "__dict__") and not callable(x) else repr(x)

    return likeness(module.getattr(name))


class _Interpreting(private.TorchDispatchMode):
    """Keeps the error that the interpreter would drop, and knows the tensors that are its own."""

    def __init__(self, recorder: StandIns, attributes: Iterable[_Attribute]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder, self._members = recorder, set[int]()
        recorder.each_tensor([x.first for x in attributes], lambda x: self._members.add(id(x)))
        self.failure: Exception | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with private.without_function_modes():
                return func(*self._recorder.each_tensor(args, self._unboxed), **kwargs or {})
        except Exception as error:
            self.failure = error
            raise

    def _unboxed(self, x: Tensor) -> Tensor:
        """A traced script keeps sizes in tensors, and reads them."""
        is_given = isinstance(x, private.FakeTensor) or id(x) in self._members
        if is_given or x.ndim or x.is_floating_point():
            return x
        with private.without_dispatch_modes():
            number = x.item()
        return torch.full((), number, dtype=x.dtype)


_WHOLE = {
    f"aten::{name}": function
    for function in (*COARSE, *KERNELS)
    if (name := function.__name__) != "linear"  # which is as good in parts
} | {"aten::tensor": torch.tensor, "aten::as_tensor": torch.as_tensor}


def _call_back_for_whole_operators(graph: Any) -> None:
    """The function mode sees nothing of a script, unless an operator of ours calls it.

    The interpreter would also fill and read the memory that fake tensors do not have.
    """
    if graph.findAllNodes("prim::tolist"):
        raise Error(VALUE_UNKNOWN)
    for kind in _WHOLE:
        for node in graph.findAllNodes(kind):
            results = list(node.outputs())
            new = graph.create(_twin_of(kind, node.schema()), list(node.inputs()), len(results))
            new.insertBefore(node)
            for theirs, ours in zip(results, new.outputs(), strict=True):
                theirs.replaceAllUsesWith(ours.setType(theirs.type()))
            node.destroy()


@cache
def _twin_of(kind: str, schema: str) -> str:
    signature = re.sub(r"=[^,)]+", "", schema[schema.index("(") :])  # or defaults are left out
    signature = signature.replace("(t[] ", "(Any ")
    name = f"tilegrad::{kind.removeprefix('aten::')}_{zlib.crc32(signature.encode())}"
    torch.library.define(name, signature)
    torch.library.impl(name, "CompositeImplicitAutograd", _WHOLE[kind])
    return name


@contextmanager
def running_scripts(recorder: StandIns) -> Iterator[None]:
    attributes: dict[tuple[Any, str], _Attribute] = {}
    run = torch.jit.ScriptFunction.__call__

    def note(module: Any, name: str) -> None:
        first, now = module.getattr(name), partial(_likeness_of, module, name)
        if (module, name) not in attributes and not isinstance(first, private.FakeTensor):
            attributes[module, name] = _Attribute(module, name, first, now(), str(recorder.here()))
            recorder.depend_on(f"a script's attribute {name}", now)

    def call(_: StandIns, original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        with private.without_function_modes(), private.without_dispatch_modes():
            graph = script.inlined_graph  # which folds constants
        if isinstance(script, torch.ScriptMethod):
            args = (script.owner, *args)
            for place in private.attributes_used_by(graph, script.owner):
                note(*place)
        rest = script.schema.arguments[len(args) :]
        kwargs = {x.name: x.default_value for x in rest if x.has_default_value()} | kwargs
        args = (*args, *(kwargs[x.name] for x in rest if x.name in kwargs))
        _call_back_for_whole_operators(graph)
        mode = _Interpreting(recorder, attributes.values())
        # A script that has run before has optimized parts, which hide their gradients.
        with private.optimizing_scripts(False):
            function = private.function_of_graph(script.name, graph)
            try:
                with mode:
                    return run(function, *recorder.faked(args))
            except RuntimeError as error:
                raise mode.failure or error from None

    kinds = (torch.ScriptMethod, torch.jit.ScriptFunction)
    try:
        with patched(recorder, [(kind, "__call__", call) for kind in kinds]):
            yield
    finally:
        assigned = [
            (old, old.module.getattr(old.name))
            for old in attributes.values()
            if _likeness_of(old.module, old.name) != old.likeness
        ]
        for old, _ in assigned:
            old.module.setattr(old.name, old.first)
    for alias, value in [_write_for(recorder, *pair) for pair in assigned]:
        alias.write(value, with_gradient=False)


def _write_for(recorder: StandIns, old: _Attribute, new: Any) -> tuple[Alias, Value]:
    """A tensor that is assigned anew carries its value to the next step."""
    types = [isinstance(x, Tensor) and repr(recorder.type_of(x)) for x in (old.first, new)]
    if not types[0] or types[0] != types[1]:
        raise Error(
            f"This script changes its attribute {old.name}, which cannot be compiled. Keep such "
            "state in a buffer of one shape, or use the module without TorchScript.",
            old.location,
        )
    return recorder.alias_of(old.first), recorder.read(new)
