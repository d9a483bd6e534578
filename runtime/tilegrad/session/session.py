"""The programs compiled for one model: which fits a call, and compiling one when none does."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from collections import deque
from typing import Any

import numpy as np

from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.options import Options
from tilegrad.session.arguments import bind_call
from tilegrad.session.optimizer import OptimizerLink
from tilegrad.session.variant import Variant, traits
from tilegrad.session.watch import ContentWatch
from tilegrad_compiler.capture.attributes import MEMBER_TABLES
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.step import build_step

MOST_VARIANTS = 16
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def unobserved(stage: str, graph: object) -> None:
    """The observer of an ordinary compilation. The tests put a verifier in its place."""


class Session:
    def __init__(
        self, model: Any, frontend: Frontend, options: Options, link: OptimizerLink | None
    ) -> None:
        self._model, self._frontend, self._options, self._link = model, frontend, options, link
        self._signature = inspect.signature(model.forward)
        self.variants: deque[tuple[Any, Variant]] = deque(maxlen=MOST_VARIANTS)
        """With the conditions of their calls; the one used last comes first."""
        self._compilations = 0
        self._random_state = np.array([self._seed(), 0], np.int64)
        self._watch_structure()

    def prepare(self, args: Arguments, kwargs: Keywords) -> tuple[Variant, list[Tensor]]:
        """The program for a call, and the call's tensors."""
        if not self._structure.holds():
            self.variants.clear()
            self._watch_structure()
        conditions, tensors = self._conditions(args, kwargs)
        for position, (compiled_for, variant) in enumerate(self.variants):
            if compiled_for == conditions and variant.fits_model():
                if position:
                    del self.variants[position]
                    self.variants.appendleft((conditions, variant))
                return variant, tensors
        variant = self.compile(args, kwargs, unobserved)
        self.variants.appendleft((conditions, variant))
        self._compilations += 1
        if self._compilations == MOST_VARIANTS + 1:
            warnings.warn(
                f"{type(self._model).__name__} has been compiled {self._compilations} times. Each "
                "new input shape, non-tensor argument or attribute value compiles it again: pad "
                "to a few shapes, and pass changing numbers as tensors.",
                stacklevel=4,
            )
        return variant, tensors

    def compile(self, args: Arguments, kwargs: Keywords, observe: Observer) -> Variant:
        frontend, link = self._frontend, self._link
        if link:
            link.refresh()
        call = bind_call(self._signature, args, kwargs)
        recorder = frontend.recorder(self._model)
        program = build_step(recorder, self._model, call, link.groups() if link else None, observe)
        return Variant(program, frontend, self._options, link, self._random_state, observe)

    def _conditions(self, args: Arguments, kwargs: Keywords) -> tuple[Any, list[Tensor]]:
        if kwargs:  # into the order of the signature, which is the order of the graph's inputs
            call = bind_call(self._signature, args, kwargs)
            args, kwargs = call.args, call.kwargs
        tensors: list[Tensor] = []
        tensor_type = self._frontend.library.Tensor
        trees = [flatten(argument, tensor_type, tensors) for argument in (*args, *kwargs.values())]
        training = None
        if self._link:
            self._link.refresh()
            training = self._link.rules, [list(map(id, group)) for group in self._link.members()]
        return (traits(tensors), trees, list(kwargs), training, self._frontend.modes()), tensors

    def _watch_structure(self) -> None:
        names = (*MEMBER_TABLES, *_HOOK_TABLES)
        tables = [getattr(module, name) for module in self._model.modules() for name in names]
        self._structure = ContentWatch([*tables, *self._frontend.global_hooks()])

    def _seed(self) -> int:
        given = getattr(self._options, "random_seed", None)
        entropy = self._frontend.entropy() if given is None else str(given).encode()
        return int.from_bytes(hashlib.sha256(entropy).digest()[:8]) >> 1
