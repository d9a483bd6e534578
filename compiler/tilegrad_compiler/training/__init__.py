"""Assembles a whole step: the forward pass, its loss, the backward pass and the updates."""
