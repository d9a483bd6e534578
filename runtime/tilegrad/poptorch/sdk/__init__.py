"""The SDK's modules. `tilegrad run` puts this folder on the search path."""

import sys


def is_present() -> bool:
    """Whether the script has imported tilegrad as `poptorch`, by that name."""
    return sys.modules.get("poptorch") is sys.modules["tilegrad"]
