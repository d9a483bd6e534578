"""PopART's rewrites, which change no result."""

from tilegrad.xl.ir import Ir


def apply_pre_alias_patterns(ir: Ir, level: str = "default") -> None:
    """Has no effect: a session runs the compiler's own passes."""
