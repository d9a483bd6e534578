"""A chip's figures, from a TOML file."""

from __future__ import annotations

import dataclasses
import os
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import StrPath, read_text

BUILT_IN = ("mk1", "mk2", "bow", "c600")
_MAY_BE_ZERO = (
    "_cycles",
    "_seconds",
    "code_bytes",
    "reserved_bytes",
    "gap_bytes",
    "low_region_bytes",
    "memory_error",
    "streaming_bytes",
)
_LEAST, _MOST, _MOST_WHOLE = 1e-9, 1e18, 2**40  # so that nothing computed from them overflows
_MOST_TILES = 2**16
_MOST_BYTES, _LONGEST_LINE = 2**16, 2000  # tomllib takes memory by the square of a key's length


@dataclasses.dataclass(frozen=True)
class Target:
    """One kind of IPU. `targets/mk2.toml` explains each figure and gives its source."""

    name: str
    tiles: int
    tile_bytes: int
    clock_hz: float
    workers: int
    half_macs: int
    half_macs_float_partials: int
    float_macs: int
    quarter_macs: int
    exchange_bytes_per_cycle: float
    copy_bytes_per_cycle: float
    sync_cycles: float
    launch_cycles: float
    matrix_launch_cycles: float
    panel_cycles: float
    run_cycles: float
    vector_macs: float
    transpose_bytes_per_cycle: float
    reduction_bytes_per_cycle: float
    reserved_bytes: int
    kernel_code_bytes: int
    exchange_code_bytes: int
    call_code_bytes: int
    gap_bytes: int
    link_bytes_per_second: float
    link_seconds: float
    pod_ipus: int
    gateway_bytes_per_second: float
    host_bytes_per_second: float
    host_seconds: float
    streaming_bytes_per_second: float
    streaming_bytes: float
    # Targets that were made or pickled without these get a Mk2's.
    memory_error: float = 0.15
    low_region_bytes: int = 212992
    bus_tiles: int = 2
    fragment_cycles: float = 6
    gather_cycles: float = 21.9
    ring_seconds: float = 2.5e-6
    host_link_ipus: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise Error(f"A target's name must be a string, not {self.name!r}.")
        for field in dataclasses.fields(self)[1:]:
            value, whole = getattr(self, field.name), field.type == "int"
            zero = field.name.endswith(_MAY_BE_ZERO) or field.name == "quarter_macs"
            is_number = type(value) is int or (isinstance(value, float) and not whole)
            most = _MOST_WHOLE if whole else _MOST
            if not (is_number and (0 <= value <= most) and (zero or value >= _LEAST)):
                wanted = f"{'whole ' * whole}number {'from' if zero else 'above'} 0, up to {most:g}"
                raise Error(f"A target's {field.name} must be a {wanted}, not {value!r}.")
        if self.tiles > _MOST_TILES:
            raise Error(f"A target may have at most {_MOST_TILES} tiles, not {self.tiles}.")

    @property
    def interleaved_bytes(self) -> int:
        """Those above the low region. A tile that is no larger than that has a single region."""
        return max(self.tile_bytes - self.low_region_bytes, 0) or self.tile_bytes

    @staticmethod
    def load(source: Target | StrPath) -> Target:
        """A built-in target by name, or a TOML file's. A file states what differs from `base`."""
        if isinstance(source, Target):
            return source
        if source in BUILT_IN or (_plain(source) in BUILT_IN and not Path(source).is_file()):
            return _built_in(_plain(source))
        if not (isinstance(source, str | os.PathLike) and Path(source).is_file()):
            raise Error(
                f"Unknown IPU target {source!r}. Give one of {', '.join(BUILT_IN)}, "
                "a tilegrad.Target, or the path of a TOML file."
            )
        if not (figures := _read(Path(source))):
            raise Error(f"The target {source} is empty. Give it a base or some figures.")
        base = figures.pop("base", "mk2")
        if _plain(base) not in BUILT_IN:
            raise Error(f"The base of {source} must be one of {', '.join(BUILT_IN)}, not {base!r}.")
        try:
            return _built_in(_plain(base)).replace(**{"name": Path(source).stem, **figures})
        except Error as error:
            raise Error(f"{source}: {error}") from None

    def replace(self, /, **figures: Any) -> Target:
        """A copy with other figures, for asking "what if"."""
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in figures if name not in known]:
            raise Error(f"A target has no {', '.join(unknown)}. It has {', '.join(known)}.")
        return dataclasses.replace(self, **figures)


def _plain(name: object) -> str:
    return name.strip().lower() if isinstance(name, str) else ""


@cache
def _built_in(name: str) -> Target:
    figures = _read(Path(__file__).with_name(f"{name}.toml"))
    base = figures.pop("base", None)
    return _built_in(base).replace(**figures) if base else Target(**figures)


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path, _MOST_BYTES)
    try:
        if any(len(line) > _LONGEST_LINE for line in text.split("\n")):
            raise ValueError(f"a line has more than {_LONGEST_LINE} characters")
        return tomllib.loads(text)
    except (RecursionError, ValueError) as error:
        raise Error(f"Cannot read the target {path}: {error}") from None
