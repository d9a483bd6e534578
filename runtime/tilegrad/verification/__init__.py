"""`verify`: one compiled step, held against eager."""

from tilegrad.verification.comparison import MismatchError, Verification, verify

__all__ = ["MismatchError", "Verification", "verify"]
