"""Recognises a text that is made only to be shown."""

from __future__ import annotations

import ast
import linecache
from contextlib import suppress
from functools import lru_cache
from types import FrameType

_SHOWING = frozenset(
    {"_assert", "debug", "error", "info", "print", "warn", "warning", "warning_once"}
)


def is_in_a_message(frame: FrameType) -> bool:
    """Whether it is in a statement such as `print(…)` or `logger.info(…)`."""
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return frame.f_lineno in _lines_of_messages(source)


@lru_cache(maxsize=16)
def _lines_of_messages(source: str) -> set[int]:
    lines: set[int] = set()
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))) if (
                    name in _SHOWING
                ):
                    lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    return lines
