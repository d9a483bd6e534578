"""Reads ONNX files, and says what their operators mean in terms of `op`."""
