"""Finds the module and the user's line that the running code belongs to."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Mapping, Sequence
from types import FrameType

from tilegrad_compiler.core.values import Origin

LIBRARIES = frozenset({"torch", "tilegrad", "tilegrad_compiler", "contextlib"})


def current_origin(module_paths: Mapping[int, str], excluded_paths: Sequence[str] = ()) -> Origin:
    source = ""
    frame: FrameType | None = sys._getframe(1)
    module = None
    while frame and (module is None or not source):
        code = frame.f_code
        is_users = (
            not source and frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES
        )
        if is_users and not any(part in code.co_filename for part in excluded_paths):
            text = linecache.getline(code.co_filename, frame.f_lineno).strip()
            source = f"{code.co_filename}:{frame.f_lineno}: {text}".rstrip(": ")
        if module is None and code.co_name == "_call_impl":
            module = module_paths.get(id(frame.f_locals["self"]))
        frame = frame.f_back
    return Origin(module or "", source)
