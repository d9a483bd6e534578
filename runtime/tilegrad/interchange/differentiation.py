"""Adds gradients to an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilegrad.storage.onnx_models import embed
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Array, Value, full, interpreting, zeros_like
from tilegrad_compiler.errors import Error

if TYPE_CHECKING:
    import onnx

    from tilegrad_compiler.capture.onnx_files.file import Source


def differentiate(onnx_model: Source, of: str, wrt: str | Sequence[str]) -> onnx.ModelProto:
    """A model with one more output, `<name>.grad`, for each input or initializer in `wrt`.

    It is the gradient of the sum of the value `of`. Where that name is taken, as in a second
    derivative, `.grad` is added again.
    """
    try:
        return _with_gradients(onnx_model, of, [wrt] if isinstance(wrt, str) else wrt)
    except MemoryError:
        raise Error("There is not enough memory to differentiate this model.") from None


def _with_gradients(onnx_model: Source, of: str, wrt: Sequence[str]) -> onnx.ModelProto:
    from tilegrad.backends.standard import lower_to_standard  # these bring in onnx
    from tilegrad.interchange import standard
    from tilegrad_compiler.capture.onnx_files.file import OnnxFile
    from tilegrad_compiler.graph.builder import GraphBuilder

    file, builder = OnnxFile(onnx_model), GraphBuilder()
    wrt = list(dict.fromkeys(wrt))
    named = {*wrt, *file.weights()}
    stored = {name: x for name, x in file.tensors.items() if name in named}
    types = {name: file.input_type(name) for name in file.inputs}
    types |= {name: Array(x) for name, x in stored.items()}
    for name in wrt:
        if name not in types or types[name].dtype not in FLOATS:
            raise Error(f"'{name}' is not a float input or initializer, so it has no gradient.")
    given: dict[str, Value] = {name: builder.input(name, like) for name, like in types.items()}
    with interpreting(builder):
        *results, target = file.run(given, [*file.outputs, of], training=False)
        if target.dtype not in FLOATS:
            raise Error(f"'{of}' is {target}, and only floats can be differentiated.")
        seed = full(target.shape, 1, target.dtype)
        gradients = builder.backward([(target, seed)], [given[name] for name in wrt])
        outputs = dict(zip(file.outputs, results, strict=True))
        for name in wrt:
            label = f"{name}.grad"
            while label in outputs or label in given:
                label += ".grad"
            outputs[label] = gradients.get(given[name]) or zeros_like(given[name])
    for name, y in outputs.items():
        builder.output(name, y)
    lower_to_standard(builder.graph)
    model, tensors = standard.with_stored_inputs(standard.as_model(builder.graph), stored)
    if builder.random_state:
        standard.draw_random_state(model, str(builder.lift(builder.random_state).name))
    embed(model, tensors)
    return model
