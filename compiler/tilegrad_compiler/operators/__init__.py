"""The operator table: each operator's shape rule, numpy kernel and gradient rule."""

from tilegrad_compiler.operators import (  # noqa: F401  (importing a family fills the table)
    attention,
    branching,
    control_flow,
    convolution,
    elementwise,
    gradient_flow,
    host,
    indexing,
    layout,
    linear_systems,
    matmul,
    more_updates,
    normalization,
    pooling,
    random,
    recurrent,
    reductions,
    softmax,
    special,
    updates,
)
