"""Adds gradients to an ONNX model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING

from tilegrad.storage.onnx_models import embed
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.shapes import Symbol, has_symbols
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import Array, Value, full, interpreting, op, zeros_like
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.operators.assertions import confirmed

if TYPE_CHECKING:
    import onnx

    from tilegrad_compiler.capture.onnx_files.file import OnnxFile, Source
    from tilegrad_compiler.graph.builder import GraphBuilder

_EXAMPLES = (64, 8, 2, 512)
"""For free dimensions. One may be too long for a table, or too short for a kernel."""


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
    from tilegrad_compiler.capture.onnx_files.file import OnnxFile  # this brings in onnx

    file, errors = OnnxFile(onnx_model), []
    is_free = any(has_symbols(file.input_type(name).shape) for name in file.inputs)
    for example in _EXAMPLES if is_free else _EXAMPLES[:1]:
        try:
            return _for_sizes_like(example, file, of, wrt)
        except Error as error:
            errors.append(error)
    raise errors[0]


def _for_sizes_like(example: int, file: OnnxFile, of: str, wrt: Sequence[str]) -> onnx.ModelProto:
    """What the nodes ask about free dimensions is answered for `example`, and then checked."""
    from tilegrad.backends.standard import lower_to_standard
    from tilegrad.interchange import standard
    from tilegrad_compiler.graph.builder import GraphBuilder

    builder, sizes = GraphBuilder(), dict[str, Symbol]()

    def free(name: str) -> Symbol:
        """The file's own names may be any text, such as `n + 1`."""
        if name not in sizes:
            sizes[name] = builder.assumptions.size(example, f"s{len(sizes)}")
        return sizes[name]

    wrt = list(dict.fromkeys(wrt))
    named = {*wrt, *file.weights()}
    stored = {name: x for name, x in file.tensors.items() if name in named}
    types = {name: file.input_type(name, free) for name in file.inputs}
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
        holds = _checked_conditions(builder, sizes)
        for name, y in outputs.items():
            builder.output(name, op.Where(holds, y, 0) if holds else y)
    builder.assumptions.locate = _too_late
    lower_to_standard(builder.graph)
    model, tensors = standard.with_stored_inputs(standard.as_model(builder.graph), stored)
    if builder.random_state:
        standard.draw_random_state(model, str(builder.lift(builder.random_state).name))
    declared = {size.text: name for name, size in sizes.items()}
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = re.sub(r"\w+", lambda m: declared.get(m[0], m[0]), dim.dim_param)
    embed(model, tensors)
    return model


def _too_late() -> str:
    raise UnsupportedError("An operator needs fixed sizes. Give the model's inputs some.")


def _checked_conditions(builder: GraphBuilder, sizes: Mapping[str, Symbol]) -> Value | None:
    """A scalar True that the model cannot compute for sizes which break an assumption."""
    from tilegrad_compiler.capture.reading import holding

    for name, size in sizes.items():
        if isinstance(settled(size), int):
            raise UnsupportedError(
                f"An operator needs a fixed size for the free dimension '{name}'. "
                "Give it one in the model."
            )
    tests = list(map(holding, builder.assumptions.conditions))
    return confirmed(reduce(op.And, tests), "a size is out of range") if tests else None
