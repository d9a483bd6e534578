import torch

from tilegrad.aliases import alias
from tilegrad.poptorch.sdk.private import operators

tilegrad = alias(__name__, "tilegrad")
for name in ("_impl", "_poplar_executor", "_utils"):
    module = alias(f"{__name__}.{name}", f"tilegrad.poptorch.sdk.private.{name[1:]}")
    setattr(tilegrad, name, module)
for name in operators.__all__:
    setattr(torch.ops.poptorch, name, getattr(operators, name))
