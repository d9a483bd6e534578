"""A product's kernel: its plan, and the moves that bring its operands to where that wants them."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_sim._native import Resident
from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.classes import RATES
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.costs.products import (
    Product,
    has_half_partials,
    is_joint,
    kernel_of,
    plan_of,
    product_of,
    serialized,
)
from tilegrad_sim.lowering.flattening import FlatStep
from tilegrad_sim.lowering.operators import count, operands
from tilegrad_sim.lowering.storage import Widths
from tilegrad_sim.lowering.tasks import BACKWARD, Tensor
from tilegrad_sim.lowering.views import LINEAR, View
from tilegrad_sim.settings import DEFAULT_PROPORTION, Role, Settings

_OWN = "available_memory"  # the hint of a product that has a proportion of its own


class Products:
    """Those of one step. Called with one, it also decides the layouts that are still open."""

    def __init__(self, step: FlatStep, width: Widths, settings: Settings) -> None:
        self._width, self._settings, self._target = width, settings, settings.compute_target
        self._trained = {frozenset(x.shape[-2:]) for x in step.successors if x.ndim > 1}
        self._trains = any(one.origin.phase == BACKWARD for one in step.steps)

    def __call__(self, step: Step, views: Sequence[View], y: Tensor, ipu: int) -> Kernel:
        whole, turns = product_of(step)
        pieces, settings, hints = serialized(step, whole), self._settings, dict(step.origin.hints)
        width = max(2, self._width(step.outputs[0]))
        partials = 2 if width == 2 and has_half_partials(step, settings.half_partials) else 4
        if settings.float8 and width != 2:
            message = "setFloat8 narrows float16, but this product is float32. Use model.half()."
            raise UnsupportedError(message, str(step.origin))
        casts = self._casts(step, views) if settings.float8 else Kernel()
        width = 1 if settings.float8 == "products" else width
        proportion = settings.proportions.get(ipu, DEFAULT_PROPORTION)
        given = width, partials, hints.get(_OWN, proportion)
        product = self._jointly(step, pieces.product, views[1].tensor, given)
        plan = plan_of(self._target, product, *given)
        kernel = casts.feeding(kernel_of(plan).repeated(pieces.number))
        used = max(plan.tiles, 1)  # an empty product has none
        for side, (x, view, turn) in enumerate(zip(operands(step), views, turns, strict=False)):
            tensor, turned = view.tensor, turn != view.turned
            if tensor.layout is None:  # it is stored as its first product likes it
                tensor.layout, tensor.turned = (product, side), turned
                tensor.tiles = min(tensor.tiles, used)
            elif side and product.resident == Resident.weights:
                kernel = (
                    self._turning(tensor).feeding(kernel) if turned != tensor.turned else kernel
                )
            elif turned != tensor.turned or tensor.layout == LINEAR or view.is_strided:
                size = count(x) * self._width(x)
                kernel = tiles.rearrange(self._target, size, turned != tensor.turned).feeding(
                    kernel
                )
        if max(step.attributes.get("strides", [1])) > 1:  # sorted by position within the stride
            x = step.outputs[0] if product.transposed else operands(step)[0]
            kernel = kernel.then(tiles.rearrange(self._target, count(x) * self._width(x), True))
        y.layout = None if product.resident == Resident.result else product
        y.tiles = min(y.tiles, used)
        if pieces.are_terms and pieces.number > 1:
            addition = self._addition(y, pieces.keep_precision)
            kernel = kernel._replace(
                scratch=kernel.scratch + plan.result
            )  # a term beside the total
            kernel = kernel.then(addition.repeated(pieces.number - 1))
        kernel = kernel.then(self._addition(y)) if len(views) > 2 else kernel  # the bias

        def planned(share: float) -> Kernel:
            plan = plan_of(self._target, product, width, partials, hints.get(_OWN, share))
            return kernel_of(plan).repeated(pieces.number)

        return kernel._replace(planned=planned)

    def _jointly(
        self, step: Step, product: Product, right: Tensor, given: tuple[int, int, float]
    ) -> Product:
        """Leaves a linear layer's weights, or their gradient, in place if that is faster."""
        if step.operator.name.startswith("Conv"):
            return product
        groups, rows, inputs, outputs = product[:4]
        is_backward = step.origin.phase == BACKWARD
        if right.role is Role.WEIGHT and (right.layout is not None or not is_backward):
            resident, batch, sides = Resident.weights, rows, (inputs, outputs)
        elif is_backward and frozenset((rows, outputs)) in self._trained:
            resident, batch, sides = Resident.result, inputs, (rows, outputs)
        else:
            return product
        layer = Product(groups, batch, min(sides), max(sides))
        stays = is_joint(self._target, layer, self._trains, *given)
        return product._replace(resident=resident) if stays else product

    def _casts(self, step: Step, views: Sequence[View]) -> Kernel:
        """Stores weights in float8, and converts the operands that the product wants otherwise."""
        target, kernel = self._target, Kernel()
        wanted = 1 if self._settings.float8 == "products" else 2
        for x, (tensor, *_) in zip(operands(step)[:2], views, strict=False):
            if is_weight := tensor.role is Role.WEIGHT:
                tensor.size, tensor.dtype = tensor.elements, "float8"
            if wanted != (1 if is_weight else 2):
                size, row = count(x) * wanted, fixed(x.shape[-1]) * wanted
                held_by = tiles.spread(target, size)
                cast = tiles.elementwise(target, count(x), held_by, RATES["Cast"][0])
                if row % tiles.WORD_BYTES and not is_weight:  # such rows go element by element
                    cast = tiles.into_rows(target, size, wanted).then(cast)
                kernel = kernel.feeding(
                    cast._replace(scratch=tiles.share(size, held_by), tiles=held_by)
                )
        return kernel

    def _turning(self, x: Tensor) -> Kernel:
        """Each tile transposes its own block."""
        held = tiles.share(x.size, x.tiles)
        kernel = tiles.compute(self._target, held / self._target.transpose_bytes_per_cycle)
        return kernel._replace(scratch=held, tiles=x.tiles)

    def _addition(self, y: Tensor, in_float32: bool = False) -> Kernel:
        rate = RATES["Add"][in_float32 or y.size > 2 * y.elements]
        return tiles.elementwise(self._target, y.elements, y.tiles, rate)
