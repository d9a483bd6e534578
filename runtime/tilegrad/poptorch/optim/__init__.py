"""PopTorch's optimizers."""
