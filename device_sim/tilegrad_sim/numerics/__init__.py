"""The IPU's number formats, as a graph pass. onnxruntime does the arithmetic."""
