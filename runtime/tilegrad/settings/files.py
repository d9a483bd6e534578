"""Options as text. It is parsed, and can do nothing but call setters."""

from __future__ import annotations

import ast
import codecs
import json
import operator
from collections.abc import Callable
from enum import EnumType
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

from tilegrad import enums, placement
from tilegrad.settings.base import Settings
from tilegrad.settings.groups import TensorLocationSettings
from tilegrad_compiler.errors import Error

MOST_BYTES = 2**20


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
                return _ARITHMETIC[type(sign)](*numbers)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise SyntaxError(f"{ast.unparse(node)} is no plain value") from None


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ConfigFileError(f"{path} is larger than {MOST_BYTES} bytes, so it holds no options.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigFileError(f"{path} is not UTF-8 text: {error}") from None


def apply_file(options: Settings, path: Path) -> None:
    lines = _text_of(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate((line.strip().strip("\ufeff") for line in lines), 1):
        if not line or line.startswith("#"):
            continue
        try:
            call = ast.parse(line, mode="eval").body
            if not isinstance(call, ast.Call):
                raise SyntaxError("a line must call a setter")
            _value(call, options)
        except (
            SyntaxError,
            TypeError,
            ValueError,
            ArithmeticError,
            RecursionError,
            MemoryError,
            Error,
        ) as error:
            kind = "Error" if isinstance(error, Error) else "SyntaxError"
            cause = getattr(error, "msg", error)
            raise ConfigFileError(
                f"{kind} at line {number} of {path}: {cause}\n> {line[:200]}"
            ) from None


def apply_json(options: Settings, text: str) -> None:
    def converted(argument: Any) -> Any:
        """A string such as "OutputMode.All" or "torch.float16" stands for that."""
        parts = argument.split(".") if isinstance(argument, str) else []
        if len(parts) > 1 and parts[0] in _NAMES and all(part.isidentifier() for part in parts):
            return _value(ast.parse(argument, mode="eval").body, options)
        return argument

    try:
        for name, arguments in dict(json.loads(text)).items():
            setter: Any = options
            for part in name.split("."):
                setter = _member(setter, part)
            setter(*map(converted, arguments if isinstance(arguments, list) else [arguments]))
    except Error:
        raise
    except (SyntaxError, TypeError, ValueError, RecursionError) as error:
        raise ConfigFileError(f"These are no options in JSON: {error}") from None
