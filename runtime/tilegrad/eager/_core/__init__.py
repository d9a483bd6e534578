"""Tensors, the autograd graph, and the two ways to run an operator: computing and recording."""
