"""`trainingModel`, `inferenceModel`, and the executor that they return."""

from __future__ import annotations

import gc
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from tilegrad.frontends import frontend_of
from tilegrad.options import Options
from tilegrad.session.optimizer import OptimizerLink
from tilegrad_compiler.errors import Error

if TYPE_CHECKING:
    from tilegrad.session.session import Session
    from tilegrad.session.variant import Variant

_trainers: WeakValueDictionary[int, PoplarExecutor] = WeakValueDictionary()


def trainingModel(
    model: Any, options: Options | None = None, optimizer: Any = None
) -> PoplarExecutor:
    """Wraps a model whose `forward` computes a loss. Each call is one whole training step.

    The default optimizer is SGD with a learning rate of 0.01.
    """
    return PoplarExecutor(model, options, training=True, optimizer=optimizer)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    """Wraps a model for forward passes, in whichever of train and eval mode it is in."""
    return PoplarExecutor(model, options, training=False)


class PoplarExecutor:
    """A compiled model. Attributes that it lacks are read from the model."""

    def __init__(
        self, model: Any, options: Options | None, training: bool, optimizer: Any = None
    ) -> None:
        if not isinstance(options, Options | None):
            raise Error(f"Invalid type {type(options).__name__} for options: expected Options.")
        self._model = model.model if isinstance(model, PoplarExecutor) else model
        self._frontend = frontend_of(self._model)
        self._link: OptimizerLink | None = None
        self._session: Session | None = None
        self._lock = threading.RLock()
        if training:
            if optimizer is None:
                if not (parameters := list(self._model.parameters())):
                    raise Error("The model has no parameters to train. Use inferenceModel.")
                optimizer = self._frontend.library.optim.SGD(parameters, lr=0.01)
            self._link = OptimizerLink(optimizer, self._frontend)
            self._claim()
        self._options = (options or Options())._freeze()

    @property
    def model(self) -> Any:
        """The user's own module, which always shows the current weights."""
        return self._model

    @property
    def options(self) -> Options:
        """A frozen copy of the options."""
        return self._options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs one step and returns what `forward` returns, from before the update."""
        with self._lock:
            variant, tensors = self._prepare(args, kwargs)
            return variant.run(tensors)

    def __getattr__(self, name: str) -> Any:
        if name == "_model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return repr(self._model)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for these arguments without running a step."""
        with self._lock:
            self._prepare(args, kwargs)

    def isCompiled(self) -> bool:
        """False before the first call and after `destroy`."""
        return bool(self._session and self._session.variants)

    def compilationStages(self, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
        """Compiles for these arguments, and gives the name and text of the graph at every stage."""
        from tilegrad_compiler.graph.text import format_graph

        stages: list[tuple[str, str]] = []
        with self._lock:
            self._open().compile(
                args, kwargs, lambda name, g: stages.append((name, format_graph(g)))
            )
        return stages

    def setOptimizer(self, optimizer: Any) -> None:
        """Changes the optimizer. Edits to the present one reach the next call without this."""
        if self._link is None:
            raise Error("An inferenceModel has no optimizer. Use trainingModel.")
        with self._lock:
            self._link.follow(optimizer)

    def copyWeightsToHost(self) -> None:
        """Makes the model show the current weights, which on the CPU it always does."""
        self._require_compiled()

    def copyWeightsToDevice(self) -> None:
        """Makes the next call use the model's weights, which on the CPU it always does."""
        self._require_compiled()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Loads weights into the model, between two steps."""
        with self._lock:
            return self._model.load_state_dict(state_dict, strict)

    def destroy(self) -> None:
        """Frees the compiled programs, and the model for another `trainingModel`."""
        with self._lock:
            if self._session:
                self._session.variants.clear()
            self._release()

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, list[Any]]:
        if self._session and self._session.variants:
            return self._session.prepare(args, kwargs)
        self._claim()
        try:
            return self._open().prepare(args, kwargs)
        except BaseException:
            self._release()
            raise

    def _open(self) -> Session:
        from tilegrad.session.session import Session  # brings in onnx, which is slow to import

        if self._session is None:
            self._session = Session(self._model, self._frontend, self._options, self._link)
        return self._session

    def _require_compiled(self) -> None:
        if not self.isCompiled():
            raise Error("The model has not been compiled or has been destroyed. Call it first.")

    def _claim(self) -> None:
        key = id(self._model)
        if self._link and _trainers.setdefault(key, self) is not self:
            gc.collect()  # the other one may be garbage already
            if _trainers.setdefault(key, self) is not self:
                raise Error(
                    "Model has already been wrapped in trainingModel. Call destroy() on that "
                    "executor first, or give it the new optimizer with setOptimizer."
                )

    def _release(self) -> None:
        if _trainers.get(id(self._model)) is self:
            del _trainers[id(self._model)]
