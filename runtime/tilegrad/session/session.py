"""The programs compiled for one model: which fits a call, and compiling one when none does."""

from __future__ import annotations

import hashlib
import inspect
import os
import time
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._native import traits_key, watch
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.iteration import iterated
from tilegrad.backends.cpu.lowering import lower_for_cpu
from tilegrad.backends.provider import ProviderExecutable
from tilegrad.backends.residence import Residence
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.jit import disk_cache as cache
from tilegrad.jit.arguments import bind_call
from tilegrad.jit.garbage import collecting_at_the_end
from tilegrad.logs import logger
from tilegrad.poptorch import strict
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.progress import showing_progress
from tilegrad.session.state import Stores
from tilegrad.session.tracing import batching_of, cut_to_micro_batch, output_modes, trace
from tilegrad.session.variant import Variant
from tilegrad.session.watch import traits
from tilegrad.simulation import executing
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.capture.attributes import MEMBER_TABLES
from tilegrad_compiler.capture.recorder import tracing_lock
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.files import write_whole
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.assembly import assemble
from tilegrad_compiler.training.collectives import Peers
from tilegrad_compiler.training.program import Program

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
        self.saved_entry = b""
        """A cache entry from a file, which counts as compiled."""
        self.last_call: tuple[Arguments, Keywords] | None = None
        self.compilation_seconds = 0.0
        self._compilations = 0
        self._described: tuple[bytes | None, Any] = None, None
        """The latest arguments' key, and what a program for them depends on."""
        self._first_call: strict.CallShape | None = None
        self._peers: Peers | None = None
        # Each process counts its steps in a range of its own, and so draws other numbers.
        self.random_state = np.array([self._seed(), options.Distributed.processId << 40], np.int64)
        self.stores = Stores(link, self.random_state, {})
        self.residence = Residence(frontend, self._stored_tensors)
        with tracing_lock:
            self._watch_structure()

    def clear(self) -> None:
        self.variants.clear()
        self.saved_entry, self._first_call = b"", None

    def prepare(self, args: Arguments, kwargs: Keywords) -> tuple[Variant, list[Tensor]]:
        """The program for a call, and the call's tensors."""
        if not self._structure_holds():
            with tracing_lock:  # another thread's trace has its stand-ins in the model for a while
                if not self._structure_holds():
                    self.variants.clear()
                    self._watch_structure()
        conditions, tensors = self._conditions(args, kwargs)
        for position, (compiled_for, variant) in enumerate(self.variants):
            if compiled_for == conditions and variant.fits_model():
                if position:
                    del self.variants[position]
                    self.variants.appendleft((conditions, variant))
                self.last_call = args, kwargs
                return variant, tensors
        name = getattr(self._options, "model_name", type(self._model).__name__)
        shows = self._options.show_compilation_progress_bar
        with collecting_at_the_end(), showing_progress(name, unobserved, shows) as observe:
            variant = self.compile(args, kwargs, observe)
        self.variants.appendleft((conditions, variant))
        self.last_call = args, kwargs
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
        frontend, options, started = self._frontend, self._options, time.perf_counter()
        tensor_type, shape = frontend.library.Tensor, None
        if options.use_model:
            shape = strict.CallShape(bind_call(self._signature, args, kwargs), tensor_type)
            (self._first_call or shape).check(shape)
        with tracing_lock:
            training = self._link.training(self._model, options) if self._link else None
        batching, call = batching_of(options, training), bind_call(self._signature, args, kwargs)
        cut_to_micro_batch(call, tensor_type, batching.iterations * batching.pieces)
        if options.use_model:
            executing.widen_bfloat16(call, tensor_type)
        step, context = trace(self._model, frontend, options, training, call, observe)
        report = None
        if options.use_model or options.offline_target:
            strict.check_for_ipu(step, context, training is not None)
            report = executing.fitting_report(step, context, training)
        modes = output_modes(step, options)
        keeping = {name: keeping for name, (keeping, _) in modes.items()}
        program = assemble(step, training, batching, keeping, self._joined_peers())
        observe("update", program.graph)
        if options.use_model:
            executing.use_device_formats(program, options)
            observe("use_device_formats", program.graph)
        variant = Variant(step, program, batching, {k: n for k, (_, n) in modes.items()}, frontend)
        variant.report, variant.narrows = report, options.use_model
        variant.load(*self._executable(program, batching.iterations, observe), self.stores)
        self._first_call, self.compilation_seconds = shape, time.perf_counter() - started
        logger.info("Compiled %s in %.2f s", type(self._model).__name__, self.compilation_seconds)
        return variant

    def _executable(
        self, program: Program, iterations: int, observe: Observer
    ) -> tuple[CpuExecutable | ProviderExecutable, str | None]:
        options, graph, threads = self._options, program.graph, self._frontend.threads()
        if providers := options.execution_providers:
            return ProviderExecutable(program, iterations, providers, threads, self.residence), None
        folder, key = options.cache_path, cache.key_of(graph, options.native_kernels, iterations)
        if key and (
            image := cache.unsealed(key, self.saved_entry)
            or (folder and cache.read_entry(folder, key))
        ):
            return CpuExecutable(image, threads), key
        lower_for_cpu(graph, options.native_kernels, observe)
        if iterations > 1 and graph.outputs:
            graph = iterated(graph, iterations, program.arguments, program.carried)
        executable = CpuExecutable(graph, threads)
        if path := os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
            write_whole(Path(path), executable.image.model)
        if key and folder:
            cache.write_entry(folder, key, executable.image)
        return executable, key

    def _joined_peers(self) -> Peers | None:
        """The first time, all processes take the first one's weights."""
        options = self._options
        if (
            self._link
            and options.Distributed.numProcesses > 1
            and not (self._peers or options.offline_target)
        ):
            from tilegrad.training.distributed import peers_of

            peers = peers_of(options)
            for array in map(
                self._frontend.to_numpy, (*self._model.parameters(), *self._model.buffers())
            ):
                array[...] = peers.take_first(array)
            self._peers = peers
        return self._peers

    def _conditions(self, args: Arguments, kwargs: Keywords) -> tuple[Any, list[Tensor]]:
        if kwargs:  # into the order of the signature, which is the order of the graph's inputs
            call = bind_call(self._signature, args, kwargs)
            args, kwargs = call.args, call.kwargs
        key = None if kwargs else traits_key(args)
        if key is not None and key == self._described[0]:
            tensors = list(args)
        else:
            tensors, kind = [], self._frontend.library.Tensor
            trees = [flatten(argument, kind, tensors) for argument in (*args, *kwargs.values())]
            key = key if len(tensors) == len(args) else None  # another library's are constants
            self._described = key, (traits(tensors), trees, list(kwargs))
        training = self._link and self._link.conditions()
        return (self._described[1], training, self._frontend.modes()), tensors

    def _stored_tensors(self) -> list[Tensor]:
        states = self._link.optimizer.state.values() if self._link else ()
        moments = [
            x for s in states for x in s.values() if isinstance(x, self._frontend.library.Tensor)
        ]
        return [*self._model.parameters(), *self._model.buffers(), *moments]

    def _watch_structure(self) -> None:
        names = (*MEMBER_TABLES, *_HOOK_TABLES)
        tables = [getattr(module, name) for module in self._model.modules() for name in names]
        self._structure_holds = watch([*tables, *self._frontend.global_hooks()])

    def _seed(self) -> int:
        if (given := getattr(self._options, "random_seed", None)) is not None:
            return int(given % 2**63)
        return int.from_bytes(hashlib.sha256(self._frontend.entropy()).digest()[:8]) >> 1
