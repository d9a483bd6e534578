"""The parts of `Options`."""
