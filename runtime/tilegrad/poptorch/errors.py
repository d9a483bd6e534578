"""PopTorch's errors about hardware."""

from tilegrad_compiler.errors import Error


class RecoverableError(Error):
    """A hardware fault that a reset cures. With no hardware, it is never raised."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A hardware fault that no reset cures. With no hardware, it is never raised."""
