"""How closely each module's code is watched. Libraries do not change their own globals' meaning."""

from __future__ import annotations

import sys
from enum import IntEnum
from functools import cache


class Scrutiny(IntEnum):
    MUTED = 0
    """Neither it nor what it calls bears on a result, though it keeps state and reads clocks."""
    NONE = 1
    LAYERS = 2
    """The attributes that it names. It looks others up only for a caller that names them."""
    ATTRIBUTES = 3
    FULL = 4


_MUTED = (
    "_frozen_importlib importlib inspect linecache logging re threading traceback typing warnings"
)
_WITH_SETTINGS = (
    "torch.amp.grad_scaler torch.distributions torch.optim torch.utils.data "
    "tilegrad.eager.optim tilegrad.poptorch.optim"
)
_BY_PREFIX = {
    **dict.fromkeys([*_MUTED.split(), "_frozen_importlib_external"], Scrutiny.MUTED),
    **dict.fromkeys(("abc", "enum", "numpy", "torch", "torch.nn.functional"), Scrutiny.NONE),
    **dict.fromkeys(("onnx", "onnx_ir", "tilegrad", "tilegrad_compiler"), Scrutiny.NONE),
    **dict.fromkeys(("torch.ao", "torch.jit", "torch.nn", "tilegrad.eager.nn"), Scrutiny.LAYERS),
    **{
        f"tilegrad_compiler.capture.pytorch.{name}": Scrutiny.LAYERS
        for name in ("fast_path", "layers", "quantizers")  # which stand in for layers' own code
    },
    **dict.fromkeys(_WITH_SETTINGS.split(), Scrutiny.ATTRIBUTES),
}


@cache
def scrutiny_of(module: object) -> Scrutiny:
    name = str(module)
    while name not in _BY_PREFIX and "." in name:
        name = name.rpartition(".")[0]
    usual = Scrutiny.ATTRIBUTES if name in sys.stdlib_module_names else Scrutiny.FULL
    return _BY_PREFIX.get(name, usual)
