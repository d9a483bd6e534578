"""PopTorch's errors, where scripts look for them."""

from tilegrad.poptorch.errors import RecoverableError, UnrecoverableError
from tilegrad_compiler.errors import Error

__all__ = ["Error", "RecoverableError", "UnrecoverableError"]
