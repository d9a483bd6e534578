"""Products whose partial sums are float16: the total is rounded after each slice of the inputs."""

from __future__ import annotations

from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT32
from tilegrad_compiler.core.shapes import fixed, replaced
from tilegrad_compiler.core.values import Step, Value, apply, full, op
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_sim.costs.kernel import divide_up

_PANEL_INPUTS = 16
_MOST_SLICES = 64  # a longer sum is split over tiles, and their results are added in float32


def with_half_partials(step: Step) -> Value:
    a, b, *bias = filter(None, step.inputs)
    name, attributes, y = step.operator.name, step.attributes, step.outputs[0]
    groups, grain = attributes.get("group", 1), _PANEL_INPUTS
    if name == "Gemm":
        axes = (0 if attributes["transA"] else 1, 1), (1 if attributes["transB"] else 0, 1)
    elif name == "MatMul":
        axes = (a.ndim - 1, 1), (b.ndim - 2, 1)
    elif name == "ConvGradWeight":
        axes, grain = ((0, 1), (0, 1)), 1
    else:
        axes = (1, groups), (1, 1) if name == "Conv" else (0, groups)
    depth = fixed(a.shape[axes[0][0]]) // axes[0][1]
    size = min(depth, grain * divide_up(depth, grain * _MOST_SLICES))

    def add_slice(total: list[Value], parts: list[Value]) -> tuple[list[Value], list[Value]]:
        product = apply(name, *(x.cast(FLOAT32) for x in parts), **attributes)[0]
        return [(total[0].cast(FLOAT32) + product).cast(FLOAT16)], []

    slices = [_sliced(x, *where, size) for x, where in zip((a, b), axes, strict=True)]
    (total,), _ = scan(add_slice, [full(y.shape, 0, FLOAT16)], slices)
    if bias and name != "Gemm":
        bias = [bias[0].reshape(bias[0].size, *[1] * (y.ndim - 2))]
    return total + bias[0] if bias else total


def _sliced(x: Value, axis: int, groups: int, size: int) -> Value:
    """Stacks slices that each have `size` of every group along `axis`. Zeros fill the last."""
    before, after, depth = x.shape[:axis], x.shape[axis + 1 :], fixed(x.shape[axis]) // groups
    count, grouped = divide_up(depth, size), x.reshape(*before, groups, depth, *after)
    if missing := count * size - depth:
        zeros = full(replaced(grouped.shape, axis + 1, missing), 0, x.dtype)
        grouped = op.Concat(grouped, zeros, axis=axis + 1)
    split = grouped.reshape(*before, groups, count, size, *after)
    others = (i for i in range(split.ndim) if i != axis + 1)
    return split.permute(axis + 1, *others).reshape(count, *before, groups * size, *after)
