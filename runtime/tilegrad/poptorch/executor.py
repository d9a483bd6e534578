"""`trainingModel`, `inferenceModel`, and the executor that they return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from tilegrad.frontends import frontend_of
from tilegrad.locking import Locked
from tilegrad.poptorch import claims, saved_executables
from tilegrad.poptorch.enums import ConnectionType
from tilegrad.poptorch.in_forward.blocks import repr_with_blocks
from tilegrad.poptorch.options import Options, frozen, given_options, with_values
from tilegrad.poptorch.timing import Timed
from tilegrad.training.state import State
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath

if TYPE_CHECKING:  # these bring in onnx, which is slow to import
    from tilegrad.backends.timeline import Profile
    from tilegrad.compiled.function import Jitted, Trace
    from tilegrad.compiled.variant import Variant
    from tilegrad.interchange.free_sizes import DynamicAxes
    from tilegrad_sim.report.report import Report

_CHAINING = frozenset(
    {"apply", "bfloat16", "cpu", "cuda", "double", "eval", "float", "half", "ipu"}
    | {"requires_grad_", "share_memory", "to", "to_empty", "type"}
)


def trainingModel(
    model: Any, options: Options | None = None, optimizer: Any = None
) -> PoplarExecutor:
    """Wraps a model whose `forward` computes a loss. Each call is one whole training step.

    The default optimizer is SGD with a learning rate of 0.01.
    """
    return PoplarExecutor(model, options, training=True, optimizer=optimizer)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    """Wraps a model for forward passes, in the model's mode.

    If that is eval mode now, the executor stays in it until its own `train()`.
    """
    return PoplarExecutor(model, options, training=False)


def load(
    filename: StrPath,
    edit_opts_fn: Callable[[Options], object] | None = None,
    *,
    trusted: bool = False,
) -> PoplarExecutor:
    """The executor that `save` or `compileAndExport` wrote.

    This unpickles the model, which can run any code, so the file must be `trusted`.
    """
    model, optimizer, saved, own_state = saved_executables.read_parts(filename, trusted)
    options = with_values(saved, offline_target=False)
    if saved.offline_target:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(model, options, optimizer is not None, optimizer)
    executor._state.own.update(own_state)
    executor.loadExecutable(filename)
    return executor


def state_of(model: Any, options: Options, optimizer: Any) -> State:
    """For a model, or the model of an executor."""
    model, processes = (
        model.model if isinstance(model, PoplarExecutor) else model,
        options.Distributed,
    )
    state = State(
        model,
        frontend_of(model),
        seed=getattr(options, "random_seed", None),
        process=processes.processId if processes.numProcesses > 1 else None,
        replicas=options.replication_factor,
    )
    if optimizer is not None:
        state.follow(optimizer)
    return state


class PoplarExecutor(Locked, Timed):
    """A compiled model. Attributes that it lacks are read from the model."""

    def __init__(
        self, model: Any, options: Options | None, training: bool, optimizer: Any = None
    ) -> None:
        options = given_options(options)
        if not training and options.Training.gradient_accumulation != 1:
            raise Error("There are no gradients in inference: set gradientAccumulation to 1.")
        super().__init__()
        self._state = state = state_of(model, options, optimizer if training else None)
        self._model, self._is_attached = state.model, False
        self._trains, self._is_grad_enabled = training, state.frontend.library.is_grad_enabled
        self._jitted: Jitted | None = None
        if training:
            if optimizer is None:
                if not (parameters := list(self._model.parameters())):
                    raise Error("The model has no parameters to train. Use inferenceModel.")
                state.follow(state.frontend.library.optim.SGD(parameters, lr=0.01))
            claims.claim(self._model, self, options.use_model)
        elif not self._model.training:
            state.held_modes = {path: x.training for path, x in self._model.named_modules()}
        if options.replication_factor > 1:
            from tilegrad.poptorch import replica_groups

            replica_groups.offer(self, state.frontend.library.nn.Parameter)
        self._options = frozen(options, training, self._optimizer)
        self._may_run = options.connection_type != ConnectionType.Never
        self._rounds = options.device_iterations * options.Training.gradient_accumulation

    @property
    def model(self) -> Any:
        """The user's own module, which always shows the current weights."""
        return self._model

    @property
    def options(self) -> Options:
        """A frozen copy of the options."""
        return self._options

    # PopTorch's private names that libraries read.
    _user_model = model

    @property
    def _optimizer(self) -> Any:
        return self._state.link and self._state.link.optimizer

    @property
    def _executable(self) -> Jitted | None:
        return self._jitted if self.isCompiled() else None

    @property
    def _executable_inputs(self) -> Any:
        return getattr(self._executable, "example", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the steps of one batch, and returns what `forward` returns before each update."""
        if self._trains and not self._is_grad_enabled():
            raise Error(
                "A trainingModel is called under no_grad, but each of its calls updates the "
                "weights. To validate, use tilegrad.inferenceModel(model), or the model itself.",
                current_origin({}).source,
            )
        with self._lock:
            if (jitted := self._jitted) and jitted.traces and self._may_run:
                variant, tensors = jitted.prepare(args, kwargs)
            else:
                self._require_runnable()
                (variant, tensors), jitted = self._prepare(args, kwargs), self._open()
            self._is_attached, start = True, perf_counter()
            results = jitted.run(tensors) if variant.reads else variant.run(tensors)
            self._latest = start, perf_counter(), self._rounds, len(tensors), variant.result_count
            return results

    def __getattr__(self, name: str) -> Any:
        if name == "_model" or name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self._model, name)
        return partial(self._chained, member) if name in _CHAINING else member

    def train(self, mode: bool = True) -> Any:
        """Sets the model's mode, which the executor follows from then on."""
        if mode:
            self._state.held_modes = None
        return self._chained(self._model.train, mode)

    def _chained(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """So that `step = step.to(device)` still trains."""
        result = method(*args, **kwargs)
        return self if result is self._model else result

    def __repr__(self) -> str:
        return repr_with_blocks(self._model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on as this one would, random numbers too, and compiles for itself."""
        state = self._state
        arguments = self._model, self._options, bool(state.link), self._optimizer
        random_state = state.random_state if self._jitted else None
        return PoplarExecutor, arguments, (random_state, state.own, state.held_modes)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] is not None:
            self._state.random_state[:] = state[0]
        self._state.held_modes = state[2] if len(state) > 2 else None  # which older pickles lack
        self._state.own.update({name: array.copy() for name, array in state[1].items()})

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for these arguments without running a step."""
        with self._lock:
            self._prepare(args, kwargs)
            self._is_attached = self._may_run

    def isCompiled(self) -> bool:
        """False before the first call and after `destroy`."""
        return bool(self._jitted and (self._jitted.traces or self._jitted.cache.given))

    def explain(self) -> str:
        """Each program that was compiled, and what had changed to cause it."""
        return self._open().explain()

    def compilationStages(self, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
        """Compiles for these arguments, and gives the name and text of the graph at every stage."""
        from tilegrad.compiled.arguments import bind_call
        from tilegrad_compiler.graph.text import format_graph

        stages: list[tuple[str, str]] = []
        with self._lock:
            jitted, observe = (
                self._open(),
                lambda name, graph: stages.append((name, format_graph(graph))),
            )
            program = jitted.lower(bind_call(jitted.function.signature, args, kwargs), observe)
            jitted.backend.lower(program, observe)
        return stages

    def compilationTime(self) -> timedelta:
        """How long the latest compilation took."""
        if not self.isCompiled():
            raise Error("Please compile the model before obtaining its compilation time.")
        return timedelta(seconds=self._open().history.seconds)

    def profile(self) -> Profile:
        """Times the latest call's kernels, by layer, by repeating it on copies of the state."""
        with self._lock:
            if not self._latest:
                raise Error("profile() needs a call that has run.")
            return self._latest_trace("profile").program.loaded.executable.profile()

    def cycleCount(self) -> int:
        """The simulator's estimate of the latest call's cycles."""
        if not self._options.log_cycle_count:
            raise Error("Cycle count logging is disabled. Turn it on with logCycleCount(True).")
        if not self._latest:
            raise Error("Please run the model at least once before obtaining its cycle count.")
        return self.report().cycles

    def report(self) -> Report:
        """The simulator's findings for the compiled program."""
        return self._latest_trace("report").report()

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes."""
        return list(self._latest_trace("getTensorNames").variant.tensor_names)

    def getAnchoredTensor(self, short_name: str) -> Any:
        """An anchored tensor's value in the latest call."""
        if short_name not in (anchored := self._latest_trace("getAnchoredTensor").variant.anchored):
            raise UsageError(
                f"No tensor {short_name!r} has been fetched. Anchor it, and run the model."
            )
        return anchored[short_name]

    @property
    def rng_state(self) -> list[int]:
        """The seed, then the count of steps. Assigning an earlier value replays the draws."""
        self._require_compiled()
        return [int(number) for number in self._state.random_state]

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        self._require_compiled()
        if len(state) != 2 or not all(0 <= number < 2**63 for number in state):
            raise UsageError("rng_state takes two numbers from 0, as reading it gives.")
        with self._lock:
            self._state.random_state[:] = state

    def setOptimizer(self, optimizer: Any) -> None:
        """Changes the optimizer. Edits to the present one reach the next call without this."""
        if self._state.link is None:
            raise Error("An inferenceModel has no optimizer. Use trainingModel.")
        with self._lock:
            self._state.follow(optimizer)
            if self.isCompiled():
                self._state.tell_names()

    def copyWeightsToHost(self) -> None:
        """Has nothing to do: the model always shows the current weights."""
        self._require_compiled()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Whether weights had to be copied, which they never have."""
        return False

    def copyWeightsToDevice(self) -> None:
        """Has nothing to do: each call uses the model's weights."""
        self._require_compiled()

    def copyNamedBuffersToDevice(self) -> None:
        """`copyWeightsToDevice`, for the buffers in `Options.updatableNamedBuffers`."""
        self._require_compiled()
        if not self._options.updatable_named_buffers:
            raise Error("No named buffers marked as updatable via updatableNamedBuffers option.")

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
        self._is_attached = False

    def attachToDevice(self) -> None:
        """Undoes `detachFromDevice`."""
        self._require_compiled()
        self._require_runnable()
        if self._is_attached:
            raise Error("Device is already attached.")
        self._is_attached = True

    def save(
        self, filename: StrPath, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the compiled program, and with `export_model` all that `tilegrad.load` needs."""
        from tilegrad.compiled.disk_cache import sealed

        self._require_compiled()
        with self._lock, self._state.in_held_modes():
            state, jitted = self._state, self._open()
            program, rng_state = jitted.cache.given, self.rng_state if save_rng_state else None
            for latest in jitted.programs[:1]:
                program = sealed(latest.key, latest.loaded.executable.image)
            parts = self._model, self._optimizer, self._options, state.own
            saved_executables.write(filename, program, rng_state, export_model and parts)

    def compileAndExport(
        self, filename: StrPath, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """`compile`, then `save`."""
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: StrPath) -> None:
        """Takes the program and the random state from a saved file, and keeps its own weights."""
        with self._lock:
            rng_state, program = saved_executables.read_program(filename)
            self._open().cache.given, self._is_attached = program or b"none", self._may_run
            if rng_state:
                self.rng_state = rng_state

    def exportOnnx(
        self,
        path: StrPath,
        /,
        *inputs: Any,
        dynamic_axes: DynamicAxes | None = None,
        input_names: Sequence[str] = (),
        output_names: Sequence[str] = (),
        **keywords: Any,
    ) -> None:
        """Writes the model for serving: in eval mode, without the loss. Inputs are examples.

        All sizes are free that the model allows, or else those of `dynamic_axes`, which is like
        `{"input_ids": {0: "batch", 1: "length"}}`. The names are for the first tensors of the
        example, and the first outputs of the file.
        """
        from tilegrad.poptorch.exporting import export_model

        with self._lock:
            names = input_names, output_names
            export_model(self._open(), self._options, path, (inputs, keywords), dynamic_axes, names)

    def exportTrainingGraph(
        self,
        path: StrPath,
        /,
        *inputs: Any,
        dynamic_axes: DynamicAxes | None = None,
        **keywords: Any,
    ) -> None:
        """Writes one update in standard ONNX, and the state beside it as `<stem>.safetensors`."""
        from tilegrad.poptorch.exporting import export_step

        with self._lock:
            export_step(self._open(), self._options, path, (inputs, keywords), dynamic_axes)

    def saveCheckpoint(
        self, path: StrPath, notes: Mapping[str, str] | None = None, *, frozen: bool = True
    ) -> None:
        """Writes weights, buffers, optimizer state, random state and notes, as safetensors.

        Without `frozen`, weights that are not trained are left out, and loading checks their hash.
        """
        from tilegrad.training import checkpoints

        with self._lock:
            checkpoints.save(self._state, path, notes, frozen)

    def loadCheckpoint(self, path: StrPath) -> dict[str, str]:
        """Continues from a checkpoint or a training graph's state, and gives its notes."""
        from tilegrad.training import checkpoints

        with self._lock:
            return checkpoints.load(self._state, path)

    def destroy(self) -> None:
        """Frees the compiled programs, and the model for another `trainingModel`."""
        with self._lock:
            if self._jitted:
                self._jitted.traces.clear()
                self._jitted.cache.given = b""
            self._is_attached = False
            claims.release(self._model, self)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, list[Any]]:
        was_compiled = bool(self._jitted and self._jitted.traces)
        if self._state.link:
            claims.claim(self._model, self, self._options.use_model)
        try:
            return self._open().prepare(args, kwargs)
        except BaseException:
            if not was_compiled:
                claims.release(self._model, self)
            raise

    def _open(self) -> Jitted:
        from tilegrad.poptorch.lowering import JittedModel

        self._jitted = self._jitted or JittedModel(self._state, self._options)
        return self._jitted

    def _latest_trace(self, purpose: str) -> Trace:
        if not (self._jitted and self._jitted.traces):
            raise UsageError(f"The model must be compiled before {purpose}. Call it first.")
        return self._jitted.traces[0]

    def _require_compiled(self) -> None:
        if not self.isCompiled():
            raise Error("The model has not been compiled or has been destroyed. Call it first.")

    def _require_runnable(self) -> None:
        if not self._may_run:
            raise UsageError("Trying to run a model on an offline device: it can only be compiled.")
