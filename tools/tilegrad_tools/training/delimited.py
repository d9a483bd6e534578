"""Reads CSV tables as spreadsheets and scripts save them."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from tilegrad import Error
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.files import read_text
from tilegrad_compiler.memory import memory_limit

_DELIMITERS = ("\t", ";", "|", ",")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?|nan", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TRUTHS = {"true": "1", "false": "0"}
_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "?"})
_GROWTH = 20  # a cell takes that many times its length as a Python string

Row = tuple[int, list[str]]


def read(path: Path) -> tuple[dict[str, Callable[[], NDArray]], list[int]]:
    """What makes each column, and each row's line. Columns without a header count from 1."""
    text = read_text(path, memory_limit() // _GROWTH)
    text = re.sub(r"(?i)\Asep=.$", "", text, flags=re.MULTILINE)  # Excel's hint
    try:
        delimiter = max(_DELIMITERS, key=lambda mark: _usual_width(_rows(text, mark, 100))[::-1])
        rows = _rows(text, delimiter)
    except csv.Error as error:
        raise Error(f"{path} is not a CSV table: {error}.") from None
    width = _usual_width(rows)[0]
    start = next((i for i, (_, cells) in enumerate(rows) if _filled(cells) > width // 2), 0)
    rows = rows[start:]  # past a title
    if width < 2 or len(rows) < 2:
        raise Error(f"{path} needs two columns or more, and a row for each sample.")
    has_header = _is_header(rows[0][1], rows[1][1])
    names = rows.pop(0)[1] if has_header else [str(i + 1) for i in range(width)]
    for line, cells in rows:
        if len(cells) < len(_trimmed(names)) or len(_trimmed(cells)) > len(names):
            raise Error(f"Line {line} of {path} has {len(cells)} values, not {len(names)}.")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Error(f"{path} has two columns named '{twice[0]}'. Rename one.")
    lines, columns = [line for line, _ in rows], dict[str, Callable[[], NDArray]]()
    for i, name in enumerate(names):
        cells = [row[i] if i < len(row) else "" for _, row in rows]
        is_index = not i and re.fullmatch(r"(Unnamed: 0)?", name)  # as pandas and R write it
        if not is_index and (name or any(cells)):
            name = name or str(i + 1)
            columns[name] = partial(_column, cells, lines, f"the column '{name}' of {path}")
    return columns, lines


def _rows(text: str, delimiter: str, most: int | None = None) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return list(islice((row for row in rows if any(row[1]) and not _is_comment(row[1])), most))


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and _filled(cells) == 1


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _trimmed(cells: Sequence[str]) -> Sequence[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """And how many rows have it."""
    widths = Counter(width for _, cells in rows if (width := len(_trimmed(cells))) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _is_header(first: Sequence[str], second: Sequence[str]) -> bool:
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    counts = ([str(start + i) for i in range(len(numbers))] for start in (0, 1))
    is_counting = len(numbers) > 1 and numbers in counts
    pairs = zip(first, second, strict=False)
    names_a_number = any(
        a.lower() not in _MISSING and not _NUMBER.fullmatch(a) and _NUMBER.fullmatch(b)
        for a, b in pairs
    )
    return not numbers or names_a_number or (is_counting and numbers[0] == "0")


def _column(cells: Sequence[str], lines: Sequence[int], name: str) -> NDArray:
    """Numbers, unless most cells are words."""

    def fault(i: int, cause: str) -> Error:
        return Error(f"Line {lines[i]} has '{cells[i][:40]}' in {name}, {cause}.")

    plain = [_TRUTHS.get(cell.lower(), cell).replace("\N{MINUS SIGN}", "-") for cell in cells]
    if (gap := next((i for i, x in enumerate(cells) if x.lower() in _MISSING), None)) is not None:
        raise fault(gap, "which is a missing value. Fill it in, or remove the row")
    words = [i for i, cell in enumerate(plain) if not _NUMBER.fullmatch(cell)]
    if len(words) >= len(cells) / 2:
        return np.array(cells)
    if words:
        raise fault(words[0], "which is no plain number")
    if commas := [i for i, cell in enumerate(plain) if "," in cell]:
        if any("." in x for x in plain) or all(
            _MAYBE_THOUSANDS.fullmatch(plain[i]) for i in commas
        ):
            raise fault(
                commas[0], "where a comma may mark thousands or decimals. Use a point alone"
            )
        plain = [cell.replace(",", ".") for cell in plain]
    is_whole = all(len(cell) < 19 and cell.lstrip("+-").isdecimal() for cell in plain)
    return np.array(plain).astype(np.int64 if is_whole else np.float64)
