"""ONNX graphs, held in onnx-ir. Nothing that the eager front end needs may import this."""
