"""PopTorch's enumerations."""

from tilegrad.poptorch.enums import *  # noqa: F403
