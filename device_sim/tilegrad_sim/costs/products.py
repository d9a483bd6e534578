"""Matrix products and convolutions, as the C++ planner sees them."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from tilegrad_compiler.core.dtypes import FLOAT16
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_sim import _native
from tilegrad_sim.costs.kernel import Cycles, Kernel, divide_up
from tilegrad_sim.costs.tiles import VECTOR_BYTES, Pair, receive
from tilegrad_sim.targets.target import Target

_PANEL_ROW_BYTES, _FULL_PANEL_BYTES = 32, 512


class Product(NamedTuple):
    """`groups` of [batch, inputs] @ [inputs, outputs], at each tap of each window of `field`."""

    groups: int
    batch: int
    inputs: int
    outputs: int
    field: Pair = (1, 1)
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    transposed: bool = False
    of_weights: bool = False
    resident: _native.Resident = _native.Resident.nothing

    @property
    def macs(self) -> int:
        """The number of multiply-accumulates."""
        return math.prod((*self[:4], *self.field, *self.kernel))


def product_of(step: Step) -> tuple[Product, tuple[bool, bool]]:
    """The product, and for each operand whether it sums over another axis than its innermost."""
    a, b, y = (fixed_shape(x.shape) for x in (*step.inputs[:2], step.outputs[0]) if x)
    name, attributes = step.operator.name, step.attributes
    if name == "Gemm":
        turned = bool(attributes["transA"]), not attributes["transB"]
        return Product(1, y[0], a[0] if turned[0] else a[1], y[1]), turned
    if name == "MatMul":
        groups = math.prod(b[:-2]) if math.prod(b[:-2]) == 1 else math.prod(y[:-2])
        return Product(groups, math.prod(y[:-1]) // groups, a[-1], y[-1]), (False, True)
    groups, kinds = attributes["group"], (name == "ConvTranspose", name == "ConvGradWeight")
    windows, weights = {"Conv": (y, b), "ConvTranspose": (a, b), "ConvGradWeight": (b, y)}[name]
    field, kernel, stride = map(as_pair, (windows[2:], weights[2:], attributes["strides"]))
    channels = a[1] // groups, (b if kinds[1] else y)[1] // groups
    turned = kinds[1], any(kinds)
    if kernel == (1, 1):  # without neighbours the field is only more rows
        return Product(groups, a[0] * math.prod(field), *channels, of_weights=kinds[1]), turned
    return Product(groups, a[0], *channels, field, kernel, stride, *kinds), turned


def has_half_partials(step: Step, kinds: Collection[str]) -> bool:
    """For a product of float16 operands."""
    if (own := dict(step.origin.hints).get("partials_type")) is not None:
        return bool(own == FLOAT16)
    return ("conv" if step.operator.name.startswith("Conv") else "matmul") in kinds


class Pieces(NamedTuple):
    """A product that is done as `number` equal ones in turn."""

    product: Product
    number: int
    are_terms: bool
    """Whether their results are added up, rather than laid side by side."""
    keep_precision: bool


def serialized(step: Step, product: Product) -> Pieces:
    """Splits a product as `serializedMatMul` asks, or by the time steps of a recurrent layer."""
    hints = dict(step.origin.hints)
    mode, count, keep_precision = hints.get("serialization", ("", 1, False))
    sizes = {"batch": product.batch, "inputs": product.inputs, "outputs": product.outputs}
    axis = {"input_channels": "batch", "reducing_dim": "inputs"}.get(mode, "outputs")
    if "time_steps" in hints:
        count, axis = hints["time_steps"], "inputs" if step.attributes["transA"] else "batch"
    elif step.origin.phase != "forward":  # a gradient has the same sizes in other places
        axis = max(sizes, key=lambda name: (sizes[name] % count == 0, sizes[name]))
    sizes[axis] = divide_up(sizes[axis], count)
    batch, inputs, outputs = sizes.values()
    piece = product._replace(batch=batch, inputs=inputs, outputs=outputs)
    return Pieces(piece, count, axis == "inputs", keep_precision)


def as_pair(sizes: tuple[int, ...]) -> Pair:
    """The last axis, after all others as one."""
    return math.prod(sizes[:-1]), sizes[-1]


def machine(target: Target, width: int, partials: int) -> _native.Machine:
    """The target's figures for elements of `width` bytes, summed in `partials` bytes."""
    half = target.half_macs if partials == 2 else target.half_macs_float_partials
    if not (macs := {1: target.quarter_macs, 2: half, 4: target.float_macs}[width]):
        raise UnsupportedError(f"The target {target.name} cannot multiply {8 * width}-bit floats.")
    inputs, row_cycles = _PANEL_ROW_BYTES // width, 8 if width == 4 else 4
    outputs = max(1, macs * row_cycles // inputs)
    unloaded = max(0, _FULL_PANEL_BYTES - outputs * _PANEL_ROW_BYTES) / VECTOR_BYTES
    return _native.Machine(
        tiles=target.tiles,
        workers=target.workers,
        bus_tiles=target.bus_tiles,
        interleaved_bytes=target.interleaved_bytes,
        element_bytes=width,
        partial_bytes=partials,
        panel_inputs=inputs,
        panel_outputs=outputs,
        row_cycles=row_cycles,
        panel_cycles=max(0, target.panel_cycles - unloaded),
        run_cycles=target.run_cycles,
        launch_cycles=target.matrix_launch_cycles,
        sync_cycles=target.sync_cycles,
        fragment_cycles=target.fragment_cycles,
        vector_macs=target.vector_macs * 2 / width,
        exchange_bytes=target.exchange_bytes_per_cycle,
        copy_bytes=target.copy_bytes_per_cycle,
        reduction_bytes=target.reduction_bytes_per_cycle,
    )


@lru_cache(maxsize=4096)
def plan_of(
    target: Target, product: Product, width: int, partials: int, proportion: float
) -> _native.Plan:
    """The fastest split whose scratch is within `proportion` of a tile, or else the leanest."""
    limit = int(proportion * target.tile_bytes)
    return _native.plan_product(machine(target, width, partials), _native.Product(*product), limit)


@lru_cache(maxsize=4096)
def is_joint(
    target: Target, layer: Product, trains: bool, width: int, partials: int, proportion: float
) -> bool:
    """Whether a linear layer is faster if its weights stay where they are in all its passes.

    Otherwise each pass has its own plan, and the weights and their gradient move between them.
    """
    groups, batch, inputs, outputs = layer[:4]
    passes = [
        Product(groups, batch, inputs, outputs, resident=_native.Resident.weights),
        Product(groups, batch, outputs, inputs, resident=_native.Resident.weights),
        Product(groups, inputs, batch, outputs, resident=_native.Resident.result),
    ][: 3 if trains else 1]
    joint, apart = (
        sum(plan_of(target, product, width, partials, proportion).cycles for product in products)
        for products in (passes, [Product(*product[:4]) for product in passes])
    )
    move = receive(target, groups * inputs * outputs * width / target.tiles, target.tiles)
    return joint < apart + 2 * trains * move.cycles.total


def kernel_of(plan: _native.Plan) -> Kernel:
    """The cost of following a plan."""
    cycles = Cycles(plan.multiply + plan.reduce, plan.exchange, plan.sync)
    return Kernel(
        cycles,
        plan.scratch - plan.result,
        plan.tiles,
        2 + (plan.input_split > 1),
        plan.most - plan.scratch,
    )
