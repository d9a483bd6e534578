"""Records PyTorch models: a function mode over a dispatch mode, on fake tensors."""
