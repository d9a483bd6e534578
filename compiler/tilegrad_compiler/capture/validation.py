"""Recognises code that reads a tensor only to complain, as `assert (x > 0).all()` does."""

from __future__ import annotations

import dis
import sys
from itertools import pairwise
from types import FrameType


def harmless_answer() -> bool | None:
    """If the caller is about to branch on a truth and one way only raises: the other way."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("tilegrad"):
        frame = frame.f_back
    if frame is None:
        return None
    code = [i for i in dis.get_instructions(frame.f_code) if i.opname != "EXTENDED_ARG"]
    running = max(n for n, instruction in enumerate(code) if instruction.offset <= frame.f_lasti)
    # A call of `item` or `bool` comes before the branch. Since Python 3.13 a conversion does too.
    running += code[running].opname == "PRECALL"
    running += code[running].opname == "CALL"
    running += code[running].opname == "TO_BOOL"
    branch = code[running]
    if not (branch.opname.startswith("POP_JUMP") and branch.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_on = branch.opname.endswith("TRUE")
    if _only_raises(code, code[running + 1].offset):
        return jumps_on
    return not jumps_on if _only_raises(code, branch.argval) else None


def _only_raises(code: list[dis.Instruction], start: int) -> bool:
    """Whether every way on from an offset ends in `raise`."""
    waiting = {start}
    for instruction, following in pairwise([*code, code[-1]]):
        name, offset = instruction.opname, instruction.offset
        if not any(target <= offset for target in waiting):
            continue
        waiting = {target for target in waiting if target > offset}
        if name.startswith(("RETURN", "YIELD")) or "BACKWARD" in name:
            return False
        if instruction.opcode in dis.hasjrel:
            waiting.add(instruction.argval)
        if name not in ("RAISE_VARARGS", "RERAISE", "JUMP_FORWARD"):
            waiting.add(following.offset)
    return True
