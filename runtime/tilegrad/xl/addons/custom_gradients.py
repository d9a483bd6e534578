"""Gradient graphs that a module writes itself, in `build_grad`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilegrad.xl import signatures
from tilegrad.xl.errors import check
from tilegrad.xl.graph import gcg
from tilegrad.xl.tensor import Tensor, graph_input, graph_output, require_current
from tilegrad.xl.transforms.connections import GradGraphInfo, Tensors, chosen_gradients
from tilegrad_compiler.errors import Error, InvalidTypeError, UnknownKeyError

if TYPE_CHECKING:
    from tilegrad.xl.addons.graph import GraphWithNamedArgs

# popxl-addons says `build_graph` in these two, and callers match its words.
_ONLY_THERE = "within the `build_graph` method, that is, this module's `build_grad`."


class Aux:
    """What `build` leaves for `build_grad`."""

    def __init__(self) -> None:
        self._items: dict[str, Any] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def __setitem__(self, key: str, value: Any) -> None:
        self._items[key] = value

    def __getitem__(self, key: str) -> Any:
        raise Error(f"`aux` lets you only get items {_ONLY_THERE}")


class _ReadableAux(Aux):
    """The first read of a forward tensor adds an input to the gradient graph."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items, self._graph = dict(items), gcg()
        self.saved: list[Tensor] = []

    def __getitem__(self, key: str) -> Any:
        if key not in self._items:
            raise UnknownKeyError(f"`build` stored no '{key}' in `aux`, only {list(self._items)}.")
        value = self._items[key]
        if isinstance(value, Tensor) and value not in self._graph:
            self.saved.append(value)
            with self._graph:
                self._items[key] = graph_input(value.shape, value.dtype, str(key))
        return self._items[key]


class VarGrad:
    """The gradients that `build_grad` gives for variables, by dotted name."""

    def __init__(self, variables: Mapping[str, Tensor] | None = None) -> None:
        self._variables = variables
        self._items: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._items

    def __getitem__(self, name: str) -> Tensor:
        self._open()
        if name not in self._items:
            raise UnknownKeyError(f"No gradient has been given for '{name}' yet.")
        return self._items[name]

    def __setitem__(self, name: str, gradient: Tensor) -> None:
        variables = self._open()
        if not isinstance(gradient, Tensor):
            raise InvalidTypeError(f"Not a tensor: the gradient of '{name}' is {gradient!r}.")
        if name not in variables:
            raise UnknownKeyError(f"Not a variable: '{name}' is none of {list(variables)}.")
        check(
            gradient.shape == variables[name].shape,
            "Shape or meta-shape of Tensor does not match variable. "
            f"The gradient {gradient} is for {variables[name]}.",
        )
        require_current(gradient)
        self._items[name] = gradient

    def _open(self) -> Mapping[str, Tensor]:
        if self._variables is None:
            raise Error(f"`var_grad` can be used only {_ONLY_THERE}")
        return self._variables


def has_build_grad(module: object) -> bool:
    return callable(getattr(module, "build_grad", None))


def build_gradient_graph(
    forward: GraphWithNamedArgs, grads_provided: Tensors, grads_required: Tensors
) -> GradGraphInfo:
    """The forward graph is left as it was until every check has passed."""
    module: Any = forward.from_module
    parameters = inspect.signature(module.build_grad).parameters.values()
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters):
        raise InvalidTypeError(
            "The `build_grad` method signature must only have a fixed number of positional "
            "parameters as inputs."
        )
    provided, required = chosen_gradients(forward.graph, grads_provided, grads_required)
    call = signatures.bind(module.build_grad, provided, {})
    stored = [value for value in forward.aux.values() if isinstance(value, Tensor)]
    with forward.graph:
        require_current(*stored)

    with forward.graph.ir.create_empty_graph(f"{forward.graph.name}_grad") as graph:
        signatures.replace_tensors(call, signatures.as_input)
        aux, var_grad = _ReadableAux(forward.aux), VarGrad(forward.args.to_dict())
        outer = module.aux, module.var_grad
        module.aux, module.var_grad = aux, var_grad
        try:
            returned = signatures.returned_tensors(module.build_grad(*call.args))
        finally:
            module.aux, module.var_grad = outer
        gradients = _matched(forward, required, returned, var_grad)
        for gradient in gradients.values():
            graph_output(gradient)
    check(
        len(graph.inputs) == len(provided) + len(aux.saved),
        "`build_grad` cannot add inputs of its own. Pass tensors to it through `aux`.",
    )

    earlier = [forward.graph._outputs[position] for position in forward.graph._saved]
    for tensor in stored:
        if tensor not in earlier:
            forward.graph._save(tensor)
    return GradGraphInfo(graph, forward.graph, provided, aux.saved, list(gradients))


def _matched(
    forward: GraphWithNamedArgs,
    required: Sequence[Tensor],
    returned: Sequence[Tensor],
    var_grad: VarGrad,
) -> dict[Tensor, Tensor]:
    """The gradient of each required input, with the variables last."""
    names = {t: name for name, t in forward.args.to_dict().items()}
    variables, others = [t for t in required if t in names], [t for t in required if t not in names]
    if missing := [names[t] for t in variables if names[t] not in var_grad]:
        raise Error(f"Not all variable gradients have been specified: set `var_grad` of {missing}.")
    tally = f"`build_grad` returned {len(returned)} gradients for {[t.name for t in others]}."
    if len(returned) > len(others):
        raise Error(f"Too many outputs in the grad graph: {tally}")
    if len(returned) < len(others):
        raise Error(f"Not all forward graph inputs have been specified: {tally}")
    for position, (x, g) in enumerate(zip(others, returned, strict=True)):
        check(
            g.shape == x.shape,
            f"Shape or meta-shape of output Tensor at position {position}, {g}, "
            f"does not match the input {x}.",
        )
    return dict(zip(others, returned, strict=True)) | {t: var_grad[names[t]] for t in variables}
