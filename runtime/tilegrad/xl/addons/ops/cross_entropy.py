"""A loss together with its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check
from tilegrad.xl.nodes import compute_all
from tilegrad.xl.tensor import Tensor, as_tensor, require_current
from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.dtypes import widened
from tilegrad_compiler.core.values import Inputs, Value
from tilegrad_compiler.functions import losses

_REDUCTIONS = {"mean": losses.MEAN, "sum": losses.SUM, "none": losses.NONE}
_NO_LABEL = -(2**63)


def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss of logits on the last axis, and `loss_scaling` times its gradient."""
    require_current(x, labels)
    check(reduction in _REDUCTIONS, f"reduction should be one of {list(_REDUCTIONS)}.")
    check(x.rank and labels.shape == x.shape[:-1], f"{labels} does not match the logits {x}.")
    ignored = _NO_LABEL if ignore_index is None else ignore_index

    def loss_and_gradient(logits: Value, classes: Value, scale: Value) -> Sequence[Value]:
        def loss_of(inputs: Inputs) -> Sequence[Value]:
            assert inputs[0] is not None
            rows, targets = (
                inputs[0].reshape(labels.nelms, x.shape[-1]),
                classes.reshape(labels.nelms),
            )
            return [losses.cross_entropy_loss(rows, targets, None, _REDUCTIONS[reduction], ignored)]

        wide = logits.cast(widened(logits.dtype))
        [loss] = loss_of([wide])
        seed = scale.cast(wide.dtype).reshape().expand(*loss.shape)
        [gradient] = pull_back_function(loss_of, [wide], [seed], [True])
        assert gradient is not None
        loss = loss.reshape(*classes.shape) if reduction == "none" else loss
        return loss.cast(logits.dtype), gradient.cast(logits.dtype)

    scaling = as_tensor(loss_scaling, dtypes.float64)
    loss, dx = compute_all("cross_entropy", loss_and_gradient, x, labels, scaling)
    return loss, dx
