"""Turns a model into the ONNX graph of one step. Private: users import `tilegrad`."""

from tilegrad_compiler import operators  # noqa: F401  (fills the table behind `op`)
