"""PopTorch's private names that optimum-graphcore and `poptorch_geometric` use."""
