"""Writes CUDA kernels for the element-wise work, moves and reductions of a graph."""
