"""Records one call of a model's `forward` as a graph."""
