"""`trainingModel`, `inferenceModel`, and the executor that they return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from time import perf_counter
from typing import TYPE_CHECKING, Any

from tilegrad.frontends import frontend_of
from tilegrad.locking import Locked
from tilegrad.poptorch import claims
from tilegrad.poptorch import saved_executables as saving
from tilegrad.poptorch.enums import ConnectionType
from tilegrad.poptorch.in_forward.blocks import repr_with_blocks
from tilegrad.poptorch.options import Options, given_options
from tilegrad.poptorch.timing import Timed
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.interrupts import holding_ctrl_c

if TYPE_CHECKING:
    from tilegrad.backends.cpu.timeline import Profile
    from tilegrad.session.session import Session
    from tilegrad.session.variant import Variant
    from tilegrad.simulation import Report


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


class PoplarExecutor(Locked, Timed):
    """A compiled model. Attributes that it lacks are read from the model."""

    def __init__(
        self, model: Any, options: Options | None, training: bool, optimizer: Any = None
    ) -> None:
        options = given_options(options)
        if not training and options.Training.gradient_accumulation != 1:
            raise Error("There are no gradients in inference: set gradientAccumulation to 1.")
        super().__init__()
        self._model = model.model if isinstance(model, PoplarExecutor) else model
        self._frontend = frontend_of(self._model)
        self._link: OptimizerLink | None = None
        self._session: Session | None = None
        self._is_attached = False
        if training:
            if optimizer is None:
                if not (parameters := list(self._model.parameters())):
                    raise Error("The model has no parameters to train. Use inferenceModel.")
                optimizer = self._frontend.library.optim.SGD(parameters, lr=0.01)
            self._link = OptimizerLink(optimizer, self._frontend)
            claims.claim(self._model, self)
        self._options = options._freeze(training)
        self._may_run = options.connection_type != ConnectionType.Never
        self._residence = self._open().residence if options.execution_providers else None
        self._rounds = options.device_iterations * options.Training.gradient_accumulation

    @property
    def model(self) -> Any:
        """The user's own module, which always shows the current weights."""
        return self._model

    @property
    def options(self) -> Options:
        """A frozen copy of the options."""
        return self._options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the steps of one batch, and returns what `forward` returns before each update."""
        with self._lock:
            if self._residence:
                with holding_ctrl_c(), self._residence.in_use():
                    return self._run(args, kwargs)
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (session := self._session) and session.variants and self._may_run:
            variant, tensors = session.prepare(args, kwargs)
        else:
            self._require_runnable()
            variant, tensors = self._prepare(args, kwargs)
        self._is_attached, start = True, perf_counter()
        results = variant.run(tensors)
        self._latest = start, perf_counter(), self._rounds, len(tensors), variant.result_count
        return results

    def __getattr__(self, name: str) -> Any:
        if name == "_model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return repr_with_blocks(self._model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on as this one would, random numbers too, and compiles for itself."""
        optimizer = self._link.optimizer if self._link else None
        arguments = self._model, self._options, self._link is not None, optimizer
        self.copyWeightsToHostIfNeeded()
        stores = self._session and self._session.stores
        return PoplarExecutor, arguments, stores and (stores.random_state, stores.own)

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        stores = self._open().stores
        stores.random_state[:] = state[0]
        stores.own.update({name: array.copy() for name, array in state[1].items()})

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for these arguments without running a step."""
        with self._lock:
            self._prepare(args, kwargs)
            self._is_attached = self._may_run

    def isCompiled(self) -> bool:
        """False before the first call and after `destroy`."""
        return bool(self._session and (self._session.variants or self._session.saved_entry))

    def compilationStages(self, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
        """Compiles for these arguments, and gives the name and text of the graph at every stage."""
        from tilegrad_compiler.graph.text import format_graph

        stages: list[tuple[str, str]] = []
        with self._lock:
            self._open().compile(
                args, kwargs, lambda name, g: stages.append((name, format_graph(g)))
            )
        return stages

    def compilationTime(self) -> timedelta:
        """How long the latest compilation took."""
        if not self.isCompiled():
            raise Error("Please compile the model before obtaining its compilation time.")
        return timedelta(seconds=self._open().compilation_seconds)

    def profile(self) -> Profile:
        """Times the latest call's kernels, by layer, by repeating it on copies of the state."""
        with self._lock:
            executable = self._variant("profile").executable
            if (
                not (self._latest and hasattr(executable, "profile"))
                or not executable.image.outputs
            ):
                raise Error("profile() needs a call that has run, on the default CPU provider.")
            return executable.profile()

    def cycleCount(self) -> int:
        """The simulator's estimate of the latest call's cycles."""
        if not self._options.log_cycle_count:
            raise Error("Cycle count logging is disabled. Turn it on with logCycleCount(True).")
        if not self._latest:
            raise Error("Please run the model at least once before obtaining its cycle count.")
        return self.report().cycles

    def report(self) -> Report:
        """The simulator's findings for the compiled program."""
        if (report := self._variant("report").report) is None:
            raise Error("Only the simulator counts cycles. Turn it on with useIpuModel(True).")
        return report

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes."""
        return list(self._variant("getTensorNames").tensor_names)

    def getAnchoredTensor(self, short_name: str) -> Any:
        """An anchored tensor's value in the latest call."""
        if short_name not in (anchored := self._variant("getAnchoredTensor").anchored):
            raise UsageError(
                f"No tensor {short_name!r} has been fetched. Anchor it, and run the model."
            )
        return anchored[short_name]

    @property
    def rng_state(self) -> list[int]:
        """The seed, then the count of steps. Assigning an earlier value replays the draws."""
        self._require_compiled()
        return [int(number) for number in self._open().random_state]

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        self._require_compiled()
        if len(state) != 2 or not all(0 <= number < 2**63 for number in state):
            raise UsageError("rng_state takes two numbers from 0, as reading it gives.")
        with self._lock:
            self._open().random_state[:] = state

    def setOptimizer(self, optimizer: Any) -> None:
        """Changes the optimizer. Edits to the present one reach the next call without this."""
        if self._link is None:
            raise Error("An inferenceModel has no optimizer. Use trainingModel.")
        with self._lock:
            self._link.follow(optimizer)

    def copyWeightsToHost(self) -> None:
        """Makes the model show the current weights, which on the CPU it always does."""
        self._require_compiled()
        self.copyWeightsToHostIfNeeded()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Whether weights had to be copied, which on the CPU they never have."""
        return bool(self._residence and self._residence.fetch_all())

    def copyWeightsToDevice(self) -> None:
        """Makes the next call use the model's weights, which on the CPU it always does."""
        self.copyWeightsToHost()  # which keeps the host's edits

    def copyNamedBuffersToDevice(self) -> None:
        """`copyWeightsToDevice`, for the buffers in `Options.updatableNamedBuffers`."""
        self._require_compiled()
        if not self._options.updatable_named_buffers:
            raise Error("No named buffers marked as updatable. List them in updatableNamedBuffers.")
        self.copyWeightsToDevice()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Loads weights into the model, between two steps."""
        with self._lock:
            return self._model.load_state_dict(state_dict, strict)

    def isAttachedToDevice(self) -> bool:
        """True from compiling until `detachFromDevice` or `destroy`."""
        return self._is_attached

    def detachFromDevice(self) -> None:
        """Stays compiled, with all state on the host. The next call attaches again."""
        self._require_compiled()
        if not self._is_attached:
            raise Error("Device is not attached.")
        self.copyWeightsToHostIfNeeded()
        self._is_attached = False

    def attachToDevice(self) -> None:
        """Undoes `detachFromDevice`."""
        self._require_compiled()
        self._require_runnable()
        if self._is_attached:
            raise Error("Device is already attached.")
        self._is_attached = True

    def save(
        self, filename: saving.Filename, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the compiled program, and with `export_model` all that `tilegrad.load` needs."""
        self._require_compiled()
        with self._lock:
            saving.save(self, filename, export_model, save_rng_state)

    def compileAndExport(
        self, filename: saving.Filename, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """`compile`, then `save`."""
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: saving.Filename) -> None:
        """Takes the program and the random state from a saved file, and keeps its own weights."""
        with self._lock:
            saving.install(self, filename)

    def exportOnnx(self, path: saving.Filename, /, *inputs: Any, **keywords: Any) -> None:
        """Writes the model for serving: in eval mode, without the loss. Inputs are examples."""
        from tilegrad.interchange.exports import export_model

        with self._lock:
            export_model(self._open(), path, inputs, keywords)

    def exportTrainingGraph(self, path: saving.Filename, /, *inputs: Any, **keywords: Any) -> None:
        """Writes one update in standard ONNX, and the state beside it as `<stem>.safetensors`."""
        from tilegrad.interchange.exports import export_step

        with self._lock:
            export_step(self._open(), path, inputs, keywords)

    def saveCheckpoint(self, path: saving.Filename) -> None:
        """Writes weights, buffers, optimizer state and random state, as safetensors."""
        from tilegrad.training import checkpoints

        with self._lock:
            checkpoints.save(self._open(), path)

    def loadCheckpoint(self, path: saving.Filename) -> None:
        """Continues from a checkpoint, or from a training graph's state. All or nothing."""
        from tilegrad.training import checkpoints

        with self._lock:
            checkpoints.load(self._open(), path)

    def destroy(self) -> None:
        """Frees the compiled programs, and the model for another `trainingModel`."""
        with self._lock:
            self.copyWeightsToHostIfNeeded()
            if self._session:
                self._session.clear()
            self._is_attached = False
            claims.release(self._model, self)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, list[Any]]:
        was_compiled = bool(self._session and self._session.variants)
        if self._link:
            claims.claim(self._model, self)
        try:
            return self._open().prepare(args, kwargs)
        except BaseException:
            if not was_compiled:
                claims.release(self._model, self)
            raise

    def _open(self) -> Session:
        from tilegrad.session.session import Session  # brings in onnx, which is slow to import

        if self._session is None:
            self._session = Session(self._model, self._frontend, self._options, self._link)
        return self._session

    def _variant(self, purpose: str) -> Variant:
        if not (self._session and self._session.variants):
            raise UsageError(f"The model must be compiled before {purpose}. Call it first.")
        return self._session.variants[0][1]

    def _require_compiled(self) -> None:
        if not self.isCompiled():
            raise Error("The model has not been compiled or has been destroyed. Call it first.")

    def _require_runnable(self) -> None:
        if not self._may_run:
            raise UsageError("Trying to run a model on an offline device: it can only be compiled.")
