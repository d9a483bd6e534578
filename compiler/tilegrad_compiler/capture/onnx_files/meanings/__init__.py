"""What ONNX's operators mean. Those that ONNX defines by a function need nothing here."""

from tilegrad_compiler.capture.onnx_files.meanings import (  # noqa: F401  (these fill the table)
    classical,
    control_flow,
    elementwise,
    fused,
    fused_attention,
    indexing,
    layers,
    layout,
    quantization,
    recurrent,
    reductions,
    resizing,
    windows,
)
