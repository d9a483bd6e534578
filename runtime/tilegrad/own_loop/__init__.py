"""The ways in that leave the loop to the user: `jit`, and the back end of `torch.compile`."""
