"""A call's arguments: how they match the signature, and what a program depends on in them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tilegrad.compiled.guards import Fact, Facts, Guard, Test
from tilegrad.frontends.interface import Tensor
from tilegrad.native import _native
from tilegrad_compiler.capture.freedom import Layout
from tilegrad_compiler.capture.trees import Branch, Constant, Parsed, Tree, flatten, tensor_names
from tilegrad_compiler.core.assumptions import Condition
from tilegrad_compiler.core.symbols import text_of
from tilegrad_compiler.errors import Error, UsageError

TRAITS = ("Data type", "Shape", "Strides", "requires_grad", "Hook", "Attribute", "Device")
_MOST_SHAPES = 4096
_COMPLAINTS: dict[str, tuple[type[Error], str]] = {
    r"missing a required.*argument: '(.*)'": (Error, "Mandatory parameter {} missing"),
    r"too many positional arguments": (UsageError, "Too many arguments provided"),
    r"unexpected keyword argument '(.*?)'": (UsageError, "{} is not a valid parameter"),
    r"multiple values for argument '(.*)'": (UsageError, "Parameter {} was passed more than once"),
}


def bind_call(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """`signature.bind`, with errors that list what `forward` takes."""
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        advice = f"forward takes ({', '.join(signature.parameters)})."
        for pattern, (kind, text) in _COMPLAINTS.items():
            if found := re.search(pattern, str(error)):
                raise kind(f"{text.format(*found.groups())}: {advice}") from None
        raise UsageError(f"{error}: {advice}") from None


def traits(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a trace can learn about tensors."""
    return [
        (
            x.dtype,
            x.shape,
            x.stride(),
            x.requires_grad,
            [*(x._backward_hooks or ()), *(x._post_accumulate_grad_hooks or ())],
            [*vars(x)],
            x.device,
        )
        for x in tensors
    ]


def _repeats(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    first: dict[int, int] = {}
    return [(first[id(x)], i) for i, x in enumerate(tensors) if first.setdefault(id(x), i) != i]


def shapes_in(
    call: inspect.BoundArguments, tensor_type: type, pieces: int
) -> list[tuple[str, Sequence[int]]]:
    """Those of one micro-batch, with the tensors' names."""
    found: list[tuple[str, Sequence[int]]] = []
    for name, argument in call.arguments.items():
        tree = flatten(argument, tensor_type, tensors := list[Tensor]())
        found += zip(
            tensor_names(tree, name),
            ((*(n // pieces for n in x.shape[:1]), *x.shape[1:]) for x in tensors),
            strict=True,
        )
    return found


class _Free(tuple[str, ...]):
    def __repr__(self) -> str:
        return f"[{', '.join(self)}]"


class _NoTensor:
    """A default is no input, even if it is a tensor."""


class Arguments:
    """Those of the latest call."""

    def __init__(self, signature: inspect.Signature, tensor_type: type, pieces: int) -> None:
        self._signature, self._tensor_type, self._pieces = signature, tensor_type, pieces
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        self._key: object = None
        """Equal for calls with the same facts."""
        self.tensors: list[Tensor] = []
        self.parts: list[Any] = []
        """Their containers, and all else in them that can change."""

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Gives their tensors, in the order of a program's inputs."""
        if kwargs:
            call = bind_call(self._signature, args, kwargs)
            args, kwargs = call.args, call.kwargs
        self._args, self._kwargs = args, kwargs
        self._key = None if kwargs else _native.traits_key(args, self._tensor_type)
        tensors, self.parts = [] if self._key is None else list(args), []
        if self._key is None:
            values = (*args, *kwargs.values())
            trees = [flatten(x, self._tensor_type, tensors, self.parts) for x in values]
            self._key = trees, traits(tensors), _repeats(tensors), list(kwargs)
        self.tensors = tensors
        return tensors

    def bound(self) -> inspect.BoundArguments:
        return bind_call(self._signature, self._args, self._kwargs)

    def guard(
        self, free: Sequence[str], layouts: Mapping[int, Layout], conditions: Sequence[Condition]
    ) -> Guard:
        """The arguments that are `free` may have any value."""

        passed: set[bytes] = set()

        def watched() -> Test:
            first = self._key
            if not layouts:
                return lambda: self._key == first
            if len(passed) < _MOST_SHAPES and type(first) is bytes:
                passed.add(first)
            return lambda: (key := self._key) == first or (type(key) is bytes and key in passed)

        return Guard(partial(self._facts, free, layouts, conditions), watched)

    def _facts(
        self, free: Sequence[str], layouts: Mapping[int, Layout], conditions: Sequence[Condition]
    ) -> Facts:
        call, found = self.bound(), dict[tuple[str, str], Any]()
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                found["Number of positional arguments", name] = len(call.args)
        given = set(call.arguments)
        flatten((self._args, self._kwargs), self._tensor_type, everything := list[Tensor]())
        rows, sizes = traits(everything), dict[str, int]()
        for i, layout in layouts.items():
            if i < len(rows) and layout.fits(*self._piece(everything[i]), sizes):
                shape, strides = (_Free(map(text_of, dims)) for dims in layout[:2])
                rows[i] = rows[i][0], shape, strides, *rows[i][3:]
        rest = iter(rows)
        call.apply_defaults()
        for name, argument in call.arguments.items():
            tree = flatten(argument, self._tensor_type if name in given else _NoTensor, [])
            found.update(self._described(name, tree, rest))
        for name in free:
            found.pop(("Value", name), None)
        found["Identity", "the tensors that are given twice"] = _repeats(everything)
        facts = {Fact(*key, is_of_argument=True): value for key, value in found.items()}
        for x in conditions:  # a tensor that misfits is a change already
            is_moot = any(unknown.text not in sizes for unknown in x.difference.unknowns)
            facts[Fact("Condition", str(x), x.location)] = is_moot or x.holds(sizes)
        return facts

    def _piece(self, x: Tensor) -> tuple[Sequence[int], Sequence[int]]:
        """The shape and strides of one micro-batch of it, or none that could fit."""
        if self._pieces == 1 or not x.ndim:
            return x.shape, x.stride()
        rows, rest = divmod(x.shape[0], self._pieces)
        return ((), ()) if rest else ((rows, *x.shape[1:]), x.stride())

    def _described(self, name: str, tree: Tree, rest: Iterator[Any]) -> Iterator[Any]:
        if tree is None:
            yield ("Type", name), self._tensor_type
            yield from zip(((what, name) for what in TRAITS), next(rest), strict=True)
        elif isinstance(tree, Constant):
            yield from ((("Type", name), type(tree.value)), (("Value", name), tree))
        elif isinstance(tree, Parsed):
            yield from ((("Type", name), type(tree.original)), (("Value", name), tree))
            for i in range(tree.count):
                yield from self._described(f"{name}[{i}]", None, rest)
        elif isinstance(tree, Branch):
            keys = [key for key, _ in (*tree.items, *tree.attributes)]
            yield ("Type", name), tree.kind
            yield ("Length", name), None if issubclass(tree.kind, dict) else len(tree.items)
            yield from ((("Keys", name), set(keys)), (("Order", name), keys))
            for key, child in (*tree.items, *tree.attributes):
                yield from self._described(f"{name}[{key!s}]", child, rest)
