"""Python functions on arrays, which the host runs in the middle of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.symbols import Symbol
from tilegrad_compiler.core.values import Inputs, Step, Thunks, Value, apply
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.operators.table import add_operator, gradient


@dataclass(eq=False)
class HostFunction:
    name: str
    run: Callable[..., Sequence[NDArray]]
    types: Sequence[Value]
    backward: Callable[[Inputs, Sequence[Value], Sequence[Value]], Inputs] | None = None
    """From the results' gradients, the inputs and the results, to the inputs' gradients."""
    works_in_place: bool = False
    """Otherwise it gets copies, which it may keep or change."""

    def __call__(self, *arrays: NDArray) -> tuple[NDArray, ...]:
        results = tuple(self.run(*arrays))
        if len(results) != len(self.types) or not all(map(_fits, results, self.types)):
            raise self.misfit(results)
        return results

    def misfit(self, results: Sequence[NDArray]) -> Error:
        given = [Value(y.shape, y.dtype) for y in results]
        return Error(f"{self.name} was declared to give {list(self.types)}, but gave {given}.")


def _fits(y: NDArray, like: Value) -> bool:
    """A back end knows what the symbols stand for, and checks those."""
    pairs = zip(like.shape, y.shape, strict=False)
    is_alike = (y.ndim, y.dtype) == (like.ndim, like.dtype)
    return is_alike and all(isinstance(dim, Symbol) or dim == size for dim, size in pairs)


def call_host(function: HostFunction, *inputs: Value) -> Sequence[Value]:
    return apply("HostCall", *inputs, function=function)


def host_functions(steps: Sequence[Step]) -> list[HostFunction]:
    return [step.attributes["function"] for step in steps if step.operator.name == "HostCall"]


add_operator(
    "HostCall",
    infer=lambda *_, function: [Value(y.shape, y.dtype) for y in function.types],
    kernel=lambda *arrays, function: function(*arrays),
    widens=False,
)


@gradient("HostCall")
def _host_gradient(
    g: Value | Inputs, y: Value | Sequence[Value], *inputs: Value, function: HostFunction
) -> Thunks:
    if function.backward is None:
        raise UnsupportedError(f"{function.name} runs on the host and has no gradient.")
    gradients, results = [g] if isinstance(g, Value) else g, [y] if isinstance(y, Value) else y
    found = cache(partial(function.backward, gradients, inputs, results))

    def of_input(position: int) -> Value | None:
        return found()[position]

    return [partial(of_input, position) for position in range(len(inputs))]
