"""The back end for tensors on a GPU: onnxruntime's CUDA provider, with our kernels in it."""
