"""onnxruntime's CPU provider, with our own kernels."""
