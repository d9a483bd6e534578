"""PyTorch's signatures for the compiler's functions. Importing a family publishes its operators."""

from tilegrad.eager._ops import (  # noqa: F401
    conversion,
    creation,
    gradients,
    indexing,
    interchange,
    joins,
    matrices,
    pointwise,
    printing,
    reductions,
    resizing,
    sampling,
    shaping,
    symbols,
)
