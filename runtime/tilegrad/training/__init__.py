"""A model's step, its optimizer, its state and its checkpoints."""
