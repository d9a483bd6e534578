"""Runs one step both ways, on copies, and compares in the order of computing."""

from __future__ import annotations

import copy
import inspect
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegrad.frontends import frontend_of
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.poptorch.enums import OutputMode
from tilegrad.poptorch.executor import PoplarExecutor, state_of
from tilegrad.poptorch.options import Options, given_options, with_values
from tilegrad.poptorch.settings.groups import DistributedOptions
from tilegrad.verification.probes import Probes, gradient_of, is_gradient
from tilegrad_compiler.capture.trees import flatten, with_tensors
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, FLOATS, NDArray, float_limits
from tilegrad_compiler.errors import Error, NoLossError
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.training.loss import noting_losses

if TYPE_CHECKING:
    from tilegrad_compiler.training.step import LossPlace


class MismatchError(Error, AssertionError):
    """A compiled step differs from eager. `what` is the first tensor that does."""

    def __init__(self, what: str, detail: str) -> None:
        super().__init__(f"The compiled step differs from eager, first in {what}: {detail}.")
        self.what = what


@dataclass(frozen=True)
class Verification:
    """What `verify` found. `errors` has each tensor's relative error, in the order of computing."""

    errors: Mapping[str, float]
    trained: bool

    def __str__(self) -> str:
        worst = max(self.errors, key=self.errors.__getitem__, default="nothing")
        return (
            f"The compiled {'training step' if self.trained else 'forward pass'} equals eager in "
            f"{len(self.errors)} tensors. The largest relative error is "
            f"{self.errors.get(worst, 0):.1e}, in {worst}."
        )


@holding_ctrl_c()
def verify(
    model: Any, *inputs: Any, options: Options | None = None, optimizer: Any = None, **keywords: Any
) -> Verification:
    """Compares one compiled step with eager, on copies. Raises `MismatchError` if they differ.

    Without an optimizer it trains with SGD, or compares the forward pass if there is no loss.
    The inputs are those of a call, of which it takes the first micro-batch.
    """
    from tilegrad.compiled.arguments import bind_call  # these bring in onnx
    from tilegrad.poptorch.lowering import batching_of
    from tilegrad_compiler.training.batching import first_piece

    model = model.model if isinstance(model, PoplarExecutor) else model
    frontend, options = frontend_of(model), given_options(options)
    if any(x.is_cuda for x in model.parameters()):
        raise Error(
            "verify compares on the CPU. Give it copies of the model and inputs that are there."
        )
    cut = partial(first_piece, pieces=batching_of(options).call_pieces)
    bound = bind_call(inspect.signature(model.forward), inputs, keywords)
    bound = with_tensors(bound, frontend.library.Tensor, cut)
    call = bound.args, bound.kwargs
    counts = dict.fromkeys(("device_iterations", "replication_factor", "input_group_size"), 1)
    options = with_values(options, **counts, Distributed=DistributedOptions().disable())
    options.outputMode(OutputMode.All).Training.gradientAccumulation(1)
    if optimizer is None and (parameters := list(model.parameters())):
        try:
            sgd = frontend.library.optim.SGD(parameters, lr=0.01)
            return _Trial(frontend, model, sgd, options).run(call)
        except NoLossError:
            pass
    return _Trial(frontend, model, optimizer, options).run(call)


@contextmanager
def _same_python_draws() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class _Side:
    """A copy of the model and its optimizer, with probes."""

    def __init__(self, frontend: Frontend, model: Any, optimizer: Any, draws: list[Any]) -> None:
        self.model, self.optimizer = copy.deepcopy((model, optimizer))
        for theirs, ours in zip(model.parameters(), self.model.parameters(), strict=True):
            ours.grad = None
            for hook in (theirs._backward_hooks or {}).values():  # copying drops these
                ours.register_hook(hook)
        self.probes, forward = Probes(self.model, frontend), self.model.forward

        @wraps(forward)
        def without_chance(*args: Any, **kwargs: Any) -> Any:
            with frontend.without_chance(self.model, draws), _same_python_draws():
                return forward(*args, **kwargs)

        self.model.forward = without_chance


class _Trial:
    def __init__(self, frontend: Frontend, model: Any, optimizer: Any, options: Options) -> None:
        draws: list[Any] = []
        self._frontend, self._trains = frontend, optimizer is not None
        self._new_side = partial(_Side, frontend, model, optimizer, draws)
        self._eager, self._compiled = self._new_side(), self._new_side()
        self._options = options

    def run(self, call: Any) -> Verification:
        """Makes the step both ways, and raises `MismatchError` if they differ."""
        from tilegrad.poptorch.lowering import JittedModel

        compiled, losses = self._compiled, self._forward(self._eager, call)
        state = state_of(compiled.model, self._options, compiled.optimizer)
        jitted = JittedModel(state, self._options)
        jitted.run(jitted.prepare(*copy.deepcopy(call))[1])
        _backward(losses, place := jitted.traces[0].variant.loss_place)
        expected = self._arrays(self._eager.probes.seen)
        floats = [x.dtype for x in expected.values() if x.dtype in FLOATS] or [FLOAT32]
        tolerance = max(float(float_limits(dtype).eps) for dtype in floats) ** (1 / 3)
        errors = dict((*self._probed_errors(compiled, expected), *self._state_errors(tolerance)))
        differing = [what for what, error in errors.items() if not error <= tolerance]
        if differing and all(map(is_gradient, differing)):  # rounding may have flipped a ReLU
            guided = self._new_side()
            guided.probes.guide = self._arrays(compiled.probes.seen)
            _backward(self._forward(guided, call), place)
            again = dict(self._probed_errors(compiled, self._arrays(guided.probes.seen)))
            errors |= {k: again[k] for k in differing if again.get(k, math.inf) <= tolerance}
            differing = [k for k in differing if not errors[k] <= tolerance]
        if differing:  # a deep model may be that sensitive to rounding, in eager code too
            _backward(self._forward(shaken := self._shaken(), call), place)
            spread = {k: e for k, e in self._probed_errors(shaken, expected) if math.isfinite(e)}
            differing = [k for k in differing if not errors[k] <= tolerance + 3 * spread.get(k, 0)]
        # Inner tensors only locate a difference: a sort may order ties freely, for instance.
        if not self._eager.probes.inner.issuperset(differing):
            raise MismatchError(differing[0], f"the relative error is {errors[differing[0]]:.1e}")
        return Verification({k: e for k, e in errors.items() if k not in differing}, self._trains)

    def _forward(self, side: _Side, call: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The results of an eager run's loss functions, and of the run."""
        args, kwargs = copy.deepcopy(call)
        results: list[Tensor] = []
        marks: list[Tensor] = []
        with (
            noting_losses(lambda loss, _: marks.append(loss)),
            self._frontend.library.enable_grad(),
        ):
            flatten(side.model(*args, **kwargs), self._frontend.library.Tensor, results)
        return marks, results

    def _shaken(self) -> _Side:
        """A copy whose weights are off in their last bits."""
        side, noise = self._new_side(), np.random.default_rng(0)
        for x in map(self._frontend.to_numpy, side.model.parameters()):
            if x.dtype in FLOATS:
                x[...] = x * (1 + noise.uniform(-4, 4, x.shape) * float(float_limits(x.dtype).eps))
        return side

    def _probed_errors(
        self, side: _Side, expected: Mapping[str, NDArray]
    ) -> Iterator[tuple[str, float]]:
        actual = self._arrays(side.probes.seen)
        sizes = [_rms(x) for what, x in expected.items() if is_gradient(what)]
        # A gradient that is zero on paper is all rounding, which is as large as the others'.
        noise = max(filter(math.isfinite, sizes), default=0) * 1e-2
        for what, want in expected.items():
            if not is_gradient(what):
                yield what, _error(actual.get(what), want, 0)
            elif what in actual or what in self._trained_gradients():  # no others are computed
                yield what, _error(actual.get(what), want, noise)

    def _trained_gradients(self) -> set[str]:
        groups = self._eager.optimizer.param_groups if self._trains else []
        trained = {id(p) for group in groups for p in group["params"]}
        return {gradient_of(k) for k, p in self._eager.model.named_parameters() if id(p) in trained}

    def _state_errors(self, tolerance: float) -> Iterator[tuple[str, float]]:
        eager, parameters = self._eager, dict(self._eager.model.named_parameters())
        before = {name: x.astype(FLOAT64) for name, x in self._state(eager).items()}
        if self._trains:  # from the same gradients, since Adam turns their rounding into steps
            for name, parameter in parameters.items():
                parameter.grad = self._compiled.probes.seen.get(gradient_of(name), parameter.grad)
            eager.optimizer.step()
        now = self._state(self._compiled)
        for name, want in self._state(eager).items():
            got, floor = now[name], 0.0
            if want.dtype in FLOATS:
                scale = max(_rms(want), 1e-6 if name in parameters else 1)
                floor = scale * float(float_limits(want.dtype).eps) / tolerance
            if name in parameters and np.isfinite(before[name]).all():  # it is the step that counts
                got, want = got - before[name], want - before[name]
            yield f"the new value of {name}", _error(got, want, floor)

    def _state(self, side: _Side) -> dict[str, NDArray]:
        return self._arrays(dict((*side.model.named_parameters(), *side.model.named_buffers())))

    def _arrays(self, tensors: Mapping[str, Tensor]) -> dict[str, NDArray]:
        return {name: self._frontend.to_numpy(x) for name, x in tensors.items()}


def _backward(losses: tuple[list[Tensor], list[Tensor]], place: LossPlace | None) -> None:
    if place:
        losses[place.is_result][place.position].backward()


def _rms(x: NDArray) -> float:
    return float(np.sqrt(np.square(x.astype(FLOAT64)).sum() / max(x.size, 1)))


def _error(got: NDArray | None, want: NDArray, floor: float) -> float:
    """The root mean square of the difference, over that of the expected tensor or `floor`."""
    if got is None or got.shape != want.shape:
        return math.inf
    inexact = np.isfinite(want) & (want.dtype in FLOATS)
    got, want = got.astype(FLOAT64), want.astype(FLOAT64)
    if not np.array_equal(got[~inexact], want[~inexact], equal_nan=True):
        return math.inf
    gap, size = _rms(got[inexact] - want[inexact]), max(_rms(want[inexact]), floor)
    return gap and (gap / size if size else math.inf)
