"""Files that leave tilegrad or come back to it: ONNX exports and checkpoints."""
