"""Adam with decoupled weight decay."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from tilegrad.xl import dtypes, ops
from tilegrad.xl.addons.module import Module
from tilegrad.xl.errors import check
from tilegrad.xl.ops import var_updates
from tilegrad.xl.ops.var_updates import Factor
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor, TensorByRef, as_tensor

__all__ = ["AdamOptimizerStep"]


class AdamOptimizerStep(Module):
    """Its variables are `first_order` and `second_order`, sharded as `var` is, and `step`."""

    def build(
        self,
        var: TensorByRef,
        grad: Tensor,
        replica_grouping: ReplicaGrouping | None = None,
        *,
        lr: Factor,
        beta1: Factor = 0.9,
        beta2: Factor = 0.999,
        eps: Factor = 1e-5,
        weight_decay: Factor = 1e-2,
        first_order_dtype: dtypes.dtype = dtypes.float32,
        bias_correction: bool = True,
        global_norm: Tensor | None = None,
        global_norm_max: Factor | None = None,
    ) -> None:
        """With `global_norm_max`, scales the gradient so that `global_norm` is at most that."""
        if global_norm_max is not None:
            check(global_norm is not None, "global_norm_max requires global_norm to be given.")
            assert global_norm is not None
            limit = as_tensor(global_norm_max, global_norm.dtype)
            factor = limit / ops.maximum(global_norm, limit)
            grad = ops.cast(grad, dtypes.float32) * ops.cast(factor, dtypes.float32)
        whole = var.meta_shape or var.shape
        moment = partial(
            self.add_replica_sharded_variable_input,
            data_iter=partial(np.zeros, whole),
            by_ref=True,
            replica_grouping=replica_grouping,
            shard_over=math.prod(whole) // var.nelms,
        )
        first = moment("first_order", dtype=first_order_dtype)
        second = moment("second_order", dtype=dtypes.float32)
        var_updates.accumulate_moving_average_(first, grad, beta1)
        var_updates.accumulate_moving_average_square_(second, grad, beta2)
        step = None
        if bias_correction:
            step = self.add_variable_input("step", lambda: 0, dtypes.float32, by_ref=True)
        move = var_updates.adam_updater(first, second, var, step, weight_decay, beta1, beta2, eps)
        ops.scaled_add_(var, move, b=-lr)
