"""What surrounds a model from scikit-learn, and the scalers of ONNX's first years."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.capture.onnx_files.meanings.table import MEANINGS, meaning
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions import reductions

meaning("ai.onnx.ml.ZipMap")(lambda x, **labels: x)
meaning("Affine")(lambda x, alpha=1.0, beta=0.0: x * alpha + beta)


@meaning("ImageScaler")
def _scale_image(x: Value, bias: Sequence[float], scale: float = 1) -> Value:
    return x * scale + constant(bias, x.dtype).reshape(len(bias), 1, 1)


@meaning("ai.onnx.ml.Scaler")
def _standardize(x: Value, offset: Sequence[float], scale: Sequence[float]) -> Value:
    x = x.cast(FLOAT32)
    return (x - constant(offset, FLOAT32)) * constant(scale, FLOAT32)


@meaning("ai.onnx.ml.Normalizer")
def _normalize(x: Value, norm: str) -> Value:
    x = x.cast(FLOAT32)
    if norm == "MAX":
        size = reductions.amax(x, [-1], True)
    else:
        size = reductions.linalg_vector_norm(x, {"L1": 1, "L2": 2}[norm], -1, True)
    return x / op.Where(op.Equal(size, 0), 1, size)


@meaning("ai.onnx.ml.ArrayFeatureExtractor")
def _extract(x: Value, at: Value) -> Value:
    rows = x.reshape(1, x.size) if x.ndim == 1 else x
    chosen: Value = MEANINGS["Gather"](rows, at.reshape(at.size), axis=rows.ndim - 1)
    return chosen
