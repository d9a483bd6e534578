"""What PyTorch's operators mean, written over `op`, with ATen's names and signatures."""

from tilegrad_compiler.functions import (  # noqa: F401  (importing a family fills the registry)
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    indexing,
    linear,
    logic,
    losses,
    normalization,
    pooling,
    random,
    reductions,
    shaping,
)
