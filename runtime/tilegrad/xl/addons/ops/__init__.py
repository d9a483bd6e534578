"""Operations that popxl-addons has beyond PopXL's."""

from tilegrad.xl.addons.ops import replicated_all_reduce_TP
from tilegrad.xl.addons.ops.cross_entropy import cross_entropy_with_grad
from tilegrad.xl.addons.ops.grad_reduce_square_add import grad_reduce_square_add

__all__ = ["cross_entropy_with_grad", "grad_reduce_square_add", "replicated_all_reduce_TP"]
