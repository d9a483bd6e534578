"""Refuses what could never fit in memory, before the system kills the process for trying."""

from __future__ import annotations

import os
import resource
from contextlib import suppress
from pathlib import Path

from tilegrad_compiler.errors import Error

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NOT_WORTH_ASKING = 2**26  # bytes


def memory_limit() -> int:
    """The least of the machine's memory, the container's and the process's own caps, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(size: int, what: str) -> None:
    if size > _NOT_WORTH_ASKING and size > (limit := memory_limit()):
        needed = f"{size / 1e9:,.1f} GB" if size < 1e18 else "more than an exabyte"
        raise Error(f"{what} would take {needed}, and there are {limit / 1e9:.1f} GB of memory.")
