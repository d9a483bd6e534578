"""The parts of `tilegrad train`."""
