"""Reads from a function's bytecode which names it may use, and how."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum
from functools import lru_cache
from itertools import chain
from types import CodeType
from typing import Any, NamedTuple


class End(Enum):
    APPEND = "it is a list that is only appended to"
    STORE = "it is only assigned"
    OPEN = "any of its attributes may be read"


Use = tuple[Hashable, ...]
"""The constant keys that a value is indexed by, and then an `End` unless anything goes."""
Uses = dict[tuple[str, Use], int]
"""With the first line of each."""


class Usage(NamedTuple):
    attributes: Uses
    """String constants count too, since `getattr` may get them."""
    globals: Uses
    cells: Uses
    imports: set[str]
    has_named_access: bool
    """Whether it gives `getattr` or its like a name that is in a variable."""
    has_open_access: bool
    """Whether it reaches attributes in a way that hides their names."""
    type_tests: dict[str, int]
    """The names whose values `type(…)` or `match` may take for numbers, each with its line."""


class _Instruction(NamedTuple):
    name: str
    argument: Any
    line: int
    growth: int


BY_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_OPENING = frozenset({"vars", "globals", "dir", "__dict__", "attrgetter", "methodcaller"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


@lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    attributes, module, cells, imports = Uses(), Uses(), Uses(), set[str]()
    instructions, named_by = list(_instructions(code)), set[str]()
    for i, (name, argument, line, _) in enumerate(instructions):
        stores = name.startswith(("STORE", "DELETE"))
        if name in _ATTRIBUTE_LOADS or (stores and name.endswith("_ATTR")):
            uses = attributes
        elif name.endswith(("_GLOBAL", "_NAME")) and name != "IMPORT_NAME":
            uses = module
            named_by |= {_source_of_name(instructions, i)} if argument in BY_NAME else set()
        elif name.endswith(("_DEREF", "_CLOSURE")) and argument in code.co_freevars:
            uses = cells
        else:
            imports |= {argument} if name == "IMPORT_NAME" else set()
            for text in _identifiers(argument) if name == "LOAD_CONST" else ():
                attributes.setdefault((text, ()), line)
            continue
        uses.setdefault((argument, (End.STORE,) if stores else _use(instructions, i + 1)), line)
    for name in set(code.co_freevars) - {name for name, _ in cells}:  # handed to an inner function
        cells[name, ()] = code.co_firstlineno
    is_open = bool(named_by - {"CONST", "FAST", "DEREF"}) or not _OPENING.isdisjoint(code.co_names)
    is_named = bool(named_by - {"CONST"})
    return Usage(attributes, module, cells, imports, is_named, is_open, _type_tests(instructions))


def _type_tests(instructions: Sequence[_Instruction]) -> dict[str, int]:
    lines, found = defaultdict[int, set[str]](set), dict[str, int]()
    for name, argument, line, _ in instructions:
        loaded = _identifiers(argument) if "LOAD" in name and name != "LOAD_CONST" else ()
        lines[line] |= {name, *loaded}
    for line, words in lines.items():
        if words & {"int", "float"} and words & {"type", "__class__", "MATCH_CLASS"}:
            is_match = "MATCH_CLASS" in words  # whose subject is on some line above
            tested = (lines[i] for i in lines if i == line or (is_match and i < line))
            found |= dict.fromkeys(chain.from_iterable(tested), line)
    return found


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    for x in dis.get_instructions(code):
        line = (x.positions and x.positions.lineno) or code.co_firstlineno
        if x.opname not in ("EXTENDED_ARG", "NOP"):
            yield _Instruction(x.opname, x.argval, line, dis.stack_effect(x.opcode, x.arg))


def _identifiers(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield from filter(str.isidentifier, constant.split("."))
    elif isinstance(constant, (tuple, frozenset)):
        for item in constant:
            yield from _identifiers(item)


def _use(instructions: Sequence[_Instruction], start: int) -> Use:
    """Of the value that has just been loaded."""
    first, second = (*instructions[start : start + 2], instructions[-1], instructions[-1])[:2]
    if first.name in _ATTRIBUTE_LOADS and first.argument == "append":
        return (End.APPEND,)
    if first.name == "LOAD_CONST" and isinstance(first.argument, str):
        if second.name == "STORE_SUBSCR":
            return first.argument, End.STORE
        if second.name == "BINARY_SUBSCR":
            return first.argument, *_use(instructions, start + 2)
    return ()


def _source_of_name(instructions: Sequence[_Instruction], start: int) -> str:
    """What loads the second argument of the function that is loaded at `start`, such as CONST."""
    depth, source = 0, "unknown"
    for name, _, _, growth in instructions[start + 1 :]:
        depth += growth
        if name in ("PRECALL", "CALL") and depth <= 0:
            return source
        if "JUMP" in name or depth < 0:
            break
        if depth == 2 or (depth == 3 and growth == 2):  # since 3.13, one may load two variables
            source = name.split("_")[1] if name.startswith("LOAD_") else "unknown"
    return "unknown"
