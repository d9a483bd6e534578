"""Runs one step both ways, on copies, and compares in the order of computing."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np

from tilegrad.executor import PoplarExecutor
from tilegrad.frontends import frontend_of
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.options import Options
from tilegrad.verification.probes import Probes, gradient_of
from tilegrad_compiler.capture.active import noting_losses
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.core.dtypes import FLOATS, NDArray, float_limits
from tilegrad_compiler.errors import Error, NoLossError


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


def verify(
    model: Any, *inputs: Any, options: Options | None = None, optimizer: Any = None, **keywords: Any
) -> Verification:
    """Compares one compiled step with eager, on copies. Raises `MismatchError` if they differ.

    Without an optimizer it trains with SGD, or compares the forward pass if there is no loss.
    """
    model = model.model if isinstance(model, PoplarExecutor) else model
    frontend, call = frontend_of(model), (inputs, keywords)
    if optimizer is None and (parameters := list(model.parameters())):
        try:
            sgd = frontend.library.optim.SGD(parameters, lr=0.01)
            return _Trial(frontend, model, sgd, options).run(call)
        except NoLossError:
            pass
    return _Trial(frontend, model, optimizer, options).run(call)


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
            with frontend.without_chance(self.model, draws):
                return forward(*args, **kwargs)

        self.model.forward = without_chance


class _Trial:
    def __init__(self, frontend: Frontend, model: Any, optimizer: Any, options: Options | None) -> None:
        draws: list[Any] = []
        self._frontend, self._trains = frontend, optimizer is not None
        self._eager, self._compiled = (_Side(frontend, model, optimizer, draws) for _ in range(2))
        self._options = (options or Options()).clone()

    def run(self, call: Any) -> Verification:
        eager, compiled = self._eager, self._compiled
        step = PoplarExecutor(compiled.model, self._options, self._trains, compiled.optimizer)
        args, kwargs = copy.deepcopy(call)
        results: list[Tensor] = []
        with noting_losses() as marks, self._frontend.library.enable_grad():
            flatten(eager.model(*args, **kwargs), self._frontend.library.Tensor, results)
        args, kwargs = copy.deepcopy(call)
        step(*args, **kwargs)
        if place := step._open().variants[0][1].loss_place:
            (results if place.is_result else marks)[place.position].backward()
        return Verification(dict(self._errors()), self._trains)

    def _errors(self) -> Iterator[tuple[str, float]]:
        eager, compiled = self._eager, self._compiled
        expected, actual = self._arrays(eager.probes.seen), self._arrays(compiled.probes.seen)
        gradients = [x for what, x in expected.items() if what.startswith("the gradient")]
        # A gradient that is zero on paper is all rounding, which is as large as the others'.
        noise = max((_rms(x) for x in gradients if np.isfinite(_rms(x))), default=0) * 1e-2
        floats = [x.dtype for x in expected.values() if x.dtype in FLOATS] or [np.dtype("f4")]
        tolerance = max(float(float_limits(dtype).eps) for dtype in floats) ** (1 / 3)
        for what, want in expected.items():
            # A compiled step has no gradients that no trained weight needs.
            if what in actual or not what.startswith("the gradient"):
                floor = noise if what.startswith("the gradient") else 0
                yield what, _compared(what, actual.get(what), want, tolerance, floor)
        before = {name: x.copy() for name, x in self._state(eager).items()}
        if self._trains:  # from the same gradients, since Adam turns their rounding into steps
            for name, parameter in eager.model.named_parameters():
                parameter.grad = compiled.probes.seen.get(gradient_of(name), parameter.grad)
            eager.optimizer.step()
        now = self._state(compiled)
        for name, want in self._state(eager).items():
            what, old = f"the new value of {name}", before[name]
            if want.dtype in FLOATS and not np.array_equal(want, old):
                floor = _rms(want) * float(float_limits(want.dtype).eps) / tolerance
                want, now[name] = want.astype("f8") - old, now[name].astype("f8") - old
                yield what, _compared(what, now[name], want, tolerance, floor)
            else:
                yield what, _compared(what, now[name], want, tolerance, 0)

    def _state(self, side: _Side) -> dict[str, NDArray]:
        return self._arrays(dict((*side.model.named_parameters(), *side.model.named_buffers())))

    def _arrays(self, tensors: Mapping[str, Tensor]) -> dict[str, NDArray]:
        return {name: self._frontend.to_numpy(x) for name, x in tensors.items()}


def _rms(x: NDArray) -> float:
    return float(np.sqrt(np.square(x.astype("f8")).sum() / max(x.size, 1)))


def _compared(what: str, got: NDArray | None, want: NDArray, tolerance: float, floor: float) -> float:
    """The root mean square of the error, over that of the expected tensor."""
    if got is None or got.shape != want.shape:
        raise MismatchError(what, f"eager's has the shape {want.shape}, and the step's does not")
    is_exact, got, want = want.dtype not in FLOATS, got.astype("f8"), want.astype("f8")
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        raise MismatchError(what, "their infinities and NaNs differ")
    gap = _rms(got[finite] - want[finite])
    error = gap and gap / max(_rms(want[finite]), floor, np.finfo("f8").tiny)
    if not error <= (0 if is_exact else tolerance):
        raise MismatchError(what, f"the relative error is {error:.1e}, and may be {tolerance:.0e}")
    return error
