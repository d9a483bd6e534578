"""PopTorch's options."""

from tilegrad.poptorch.options import Anchor, Options
from tilegrad.poptorch.settings.files import ConfigFileError

__all__ = ["Anchor", "ConfigFileError", "Options"]
