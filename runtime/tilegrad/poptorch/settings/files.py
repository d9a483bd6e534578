"""Options as text. It is parsed, and can do nothing but call setters."""

from __future__ import annotations

import ast
import json
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import EnumType
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

from tilegrad.poptorch import enums, placement
from tilegrad.poptorch.settings.base import Settings
from tilegrad.poptorch.settings.groups import TensorLocationSettings
from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import FileError, read_text

MOST_BYTES = 2**20
_MOST_BITS = 64


class ConfigFileError(Error):
    """A file of options cannot be read."""


_BUILDERS = (placement.Stage, placement.Phase, placement.ExecutionStrategy, TensorLocationSettings)
_TYPES = {
    name: kind
    for name, kind in {
        **vars(enums),
        **vars(placement),
        "TensorLocationSettings": TensorLocationSettings,
    }.items()
    if isinstance(kind, EnumType) or (isinstance(kind, type) and issubclass(kind, _BUILDERS))
}
_PACKAGE = SimpleNamespace(**_TYPES, enums=SimpleNamespace(**_TYPES))
_TORCH = SimpleNamespace(half="float16", float16="float16", float="float32", float32="float32")
_NAMES = {"poptorch": _PACKAGE, "tilegrad": _PACKAGE, "torch": _TORCH, **_TYPES}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def _member(owner: Any, name: str) -> Any:
    """A setter, a group, an enumeration's member, or a name from `_NAMES`' packages."""
    if isinstance(owner, (SimpleNamespace, EnumType)):
        table = vars(owner) if isinstance(owner, SimpleNamespace) else owner.__members__
        if name in table:
            return table[name]
    elif isinstance(owner, (Settings, *_BUILDERS)) and name not in ("loadFromFile", "clone"):
        found = None if name.startswith("_") and name != "_Popart" else getattr(owner, name, None)
        if isinstance(found, (MethodType, Settings)):
            return found
    raise SyntaxError(f"{name} is not known")


def _value(node: ast.expr, options: Settings) -> Any:
    match node:
        case ast.Name(id=name):
            return _NAMES[name] if name in _NAMES else _member(options, name)
        case ast.Attribute(value=owner, attr=name):
            return _member(_value(owner, options), name)
        case ast.Call(func=function, args=args, keywords=keywords) if all(k.arg for k in keywords):
            named = {str(k.arg): _value(k.value, options) for k in keywords}
            return _value(function, options)(*(_value(x, options) for x in args), **named)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return (list if isinstance(node, ast.List) else tuple)(
                _value(x, options) for x in items
            )
        case ast.Dict(keys=keys, values=values) if all(keys):
            pairs = zip(filter(None, keys), values, strict=True)
            return {_value(k, options): _value(x, options) for k, x in pairs}
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
            numbers = [_value(x, options) for x in (left, right)]
            if all(isinstance(x, (int, float)) for x in numbers):
                return _bounded(_ARITHMETIC[type(sign)](*numbers))
    try:
        return _bounded(ast.literal_eval(node))
    except ValueError:
        raise SyntaxError(f"{ast.unparse(node)} is no plain value") from None


def _bounded(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise SyntaxError(f"a number has more than {_MOST_BITS} bits")
    return value


def _with_groups(options: Settings) -> list[Settings]:
    groups = (x for x in options._values.values() if isinstance(x, Settings))
    return [options, *(inner for group in groups for inner in _with_groups(group))]


@contextmanager
def _all_or_nothing(options: Settings) -> Iterator[None]:
    before = [(group, dict(group._values)) for group in _with_groups(options)]
    try:
        yield
    except BaseException:
        for group, values in before:
            group._values = values
        raise


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError | RecursionError):  # Python's parser raises both for that
        return "it is nested too deeply"
    return str(error.msg if isinstance(error, SyntaxError) else error)[:500]


def apply_file(options: Settings, path: Path) -> None:
    try:
        lines = read_text(path, MOST_BYTES).split("\n")
    except FileError:
        raise
    except Error as error:
        raise ConfigFileError(error.message) from None
    with _all_or_nothing(options):
        for number, line in enumerate(map(str.strip, lines), 1):
            if not line or line.startswith("#"):
                continue
            try:
                call = ast.parse(line, mode="eval").body
                if not isinstance(call, ast.Call):
                    raise SyntaxError("a line must call a setter")
                _value(call, options)
            except Exception as error:  # any setter may have been given anything
                kind = "Error" if isinstance(error, Error) else "SyntaxError"
                raise ConfigFileError(
                    f"{kind} at line {number} of {path}: {_cause(error)}\n> {line[:200]}"
                ) from None


def apply_json(options: Settings, text: str) -> None:
    def converted(argument: Any) -> Any:
        """A string such as "OutputMode.All" or "torch.float16" stands for that."""
        parts = argument.split(".") if isinstance(argument, str) else []
        if len(parts) > 1 and parts[0] in _NAMES and all(part.isidentifier() for part in parts):
            return _value(ast.parse(argument, mode="eval").body, options)
        return _bounded(argument)

    try:
        if len(text) > MOST_BYTES:
            raise ValueError(f"there are more than {MOST_BYTES:,} characters")
        with _all_or_nothing(options):
            for name, arguments in dict(json.loads(text)).items():
                setter: Any = options
                for part in name.split("."):
                    setter = _member(setter, part)
                setter(*map(converted, arguments if isinstance(arguments, list) else [arguments]))
    except Error:
        raise
    except Exception as error:
        raise ConfigFileError(f"These are no options in JSON: {_cause(error)}") from None
