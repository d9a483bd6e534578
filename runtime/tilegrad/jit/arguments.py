"""Matches a call to the signature of `forward`, with PopTorch's complaints."""

from __future__ import annotations

import inspect
import re
from typing import Any

from tilegrad_compiler.errors import Error, UsageError

_COMPLAINTS: dict[str, tuple[type[Error], str]] = {
    r"missing a required.*argument: '(.*)'": (Error, "Mandatory parameter {} missing"),
    r"too many positional arguments": (UsageError, "Too many arguments provided"),
    r"unexpected keyword argument '(.*?)'": (UsageError, "{} is not a valid parameter"),
    r"multiple values for argument '(.*)'": (UsageError, "Parameter {} was passed more than once"),
}


def bind_call(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """`signature.bind`, with errors that list what `forward` takes."""
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        advice = f"forward takes ({', '.join(signature.parameters)})."
        for pattern, (kind, text) in _COMPLAINTS.items():
            if found := re.search(pattern, str(error)):
                raise kind(f"{text.format(*found.groups())}: {advice}") from None
        raise UsageError(f"{error}: {advice}") from None
