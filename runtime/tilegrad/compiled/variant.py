"""One trace: runs its program on the host's state, repeats its effects, and gives its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np

from tilegrad.backends.interface import Executable
from tilegrad.compiled.binding import Binding
from tilegrad.compiled.gradients import Gradients, with_dead_end
from tilegrad.compiled.overlaps import Memory, overlap_error
from tilegrad.frontends.interface import Tensor
from tilegrad.training.state import State
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.python.writes import Stored
from tilegrad_compiler.capture.trees import unflatten
from tilegrad_compiler.core.dtypes import DType, NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.interrupts import before_signals, holding_ctrl_c
from tilegrad_compiler.operators.host import HostFunction, host_functions
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.program import Output, RandomState, Slot
from tilegrad_compiler.training.step import TracedStep


@dataclass(eq=False)
class Loaded:
    """A program that is ready to run, for any trace that has its form."""

    executable: Executable
    slots: dict[str, Slot]
    outputs: dict[str, Output]
    result_types: dict[DType, DType]
    host_functions: list[HostFunction]
    binding: Binding | None = None
    """The one that it has now."""
    running_in: int = 0
    """The thread that is in a step, if any."""


class Variant:
    """It keeps nothing of the trace's steps."""

    def __init__(
        self,
        step: TracedStep,
        loaded: Loaded,
        batching: Batching,
        state: State,
        tensors: list[Tensor],
    ) -> None:
        self.loaded, self._state, self._frontend = loaded, state, (frontend := state.frontend)
        self._batching, self.effects = batching, step.effects
        self._hosts = {name: x.host for name, x in step.state.items()}
        self._on_host = [function.run for function in host_functions(step.steps)]
        self._changed = {*step.changed, *step.updated.keys() - step.gradients} - step.carried.keys()
        self._trained, self._syncs = set(step.gradients), step.syncs
        has_gradients = step.found_gradients or step.left_gradients or step.argument_flags
        self._gradients = Gradients(step, frontend) if has_gradients else None
        self._carried, self._names = set(step.carried), list(step.arguments)
        self._written_arguments, self._anchors = step.written_arguments, step.anchors
        self._result_tree, self._reads_offsets = step.result_tree, step.reads_offsets
        self._results = [
            (name, frontend.loss_from_numpy if name == "loss" else frontend.from_numpy)
            for name in step.result_names
        ]
        for i in step.numbers:
            self._results[i] = step.result_names[i], _last_number
        for i in step.attached:
            self._results[i] = step.result_names[i], self._attached
        for i in step.on_host:
            name, wrap = self._results[i]
            self._results[i] = name, partial(_on_host, wrap)
        self.reads = step.reads
        self._takes_gradients = bool(step.training) and any(x.requires_grad for x in tensors)
        self._checks_arguments = any(
            (self._takes_gradients, step.reads_offsets, step.written_arguments)
        )
        self._has_effects = any(
            (step.effects.writes, step.effects.flags, step.effects.after_each_call)
        )
        extras = step.written_arguments, step.anchors, loaded.result_types, self._has_effects
        is_update = step.training or step.syncs
        has_more = step.reads or step.written_arguments or self._has_effects
        self._waits = step.device and (has_more or not is_update)
        """On a GPU, an update by itself may leave its fault for the next call to raise."""
        is_direct = batching.is_whole and not any(extras) and step.result_tree is None
        self._lone_result = self._results[0] if is_direct else None
        self.loss_place, self.tensor_names = step.loss_place, step.tensor_names
        self.result_count = len(step.results)
        self.anchored: dict[str, Tensor] = {}
        """From the latest run."""
        self._bind()

    def _bind(self) -> None:
        slots, replaced = self.loaded.slots, self.effects.reads.current
        used = (x for x in self._hosts.items() if x[0] in slots)
        memory = Memory({k: self._frontend.to_numpy(replaced.get(id(x), x)) for k, x in used})
        memory.require_apart(self._changed)
        memory.require_apart(
            self._trained, self._trained if self._batching.iterations == 1 else None
        )
        self._draws = any(isinstance(slot, RandomState) for slot in slots.values())
        if self._draws:
            self._state.claim_seed()
        written = self._changed | self._trained | self._carried
        self._binding = Binding(slots, self._hosts, self._state, written, self._carried, replaced)
        self._memory, self._replaced_count = memory, len(replaced)

    def run(self, tensors: list[Tensor]) -> Any:
        loaded, binding, effects = self.loaded, self._binding, self.effects
        if loaded.running_in == (thread := get_ident()):
            raise Error("An executor cannot be called from inside its own step.")
        has_moved = not binding.guard.is_untouched() and bool(binding.guard.changes())
        if self._gradients and self._gradients.prepare(self._hosts, tensors):
            has_moved = True
        if has_moved or len(effects.reads.current) != self._replaced_count:
            self._bind()
            binding = self._binding
        if loaded.binding is not binding:
            loaded.binding = None
            loaded.executable.bind(binding.arrays)
            for function, run in zip(loaded.host_functions, self._on_host, strict=True):
                function.run = run
            loaded.binding = binding
        if self._checks_arguments or (self._changed and any(map(self._memory.may_share, tensors))):
            self._check(tensors)
        effects.is_spent = True
        if self._draws:
            self._state.claim_seed()
        if binding.is_behind or (self._syncs and self._state.link):
            with before_signals(self._flush_for):
                return self._run(tensors, thread)
        return self._run(tensors, thread)

    def _flush_for(self, handler: Callable[[], Any]) -> None:
        self._binding.flush()
        self._sync()
        handler()

    def _sync(self) -> None:
        for sync in self._syncs:
            sync()

    def _attached(self, array: NDArray) -> Tensor:
        return with_dead_end(self._frontend.library, self._frontend.from_numpy(array))

    def _run(self, tensors: list[Tensor], thread: int) -> Any:
        loaded, binding = self.loaded, self._binding
        try:
            loaded.running_in = thread
            binding.before_run()
            outputs = loaded.executable.run(tensors, self._frontend.to_numpy)
            if self._waits:
                loaded.executable.finish()
            if self._gradients:
                self._gradients.leave(outputs, tensors)
            if self._has_effects:
                with holding_ctrl_c():
                    binding.after_run()
                    self._repeat_effects(outputs, tensors)
            else:
                binding.after_run()
                for sync in self._syncs:
                    sync()
        except BaseException:
            binding.after_interruption()
            self._sync()
            raise
        finally:
            loaded.running_in = 0
        if self._lone_result:
            name, wrap = self._lone_result
            return wrap(outputs[name])
        return self._delivered(outputs, tensors)

    def _check(self, tensors: list[Tensor]) -> None:
        if self._reads_offsets and not all(map(_lies_plainly, (*tensors, *self._hosts.values()))):
            raise Error(
                "The model uses as_strided, so its inputs and weights must be contiguous and "
                "start their storage. Pass x.clone(memory_format=torch.contiguous_format)."
            )
        named = dict(zip(self._names, tensors, strict=True))
        if self._takes_gradients and self._state.link:
            trained = {id(weight) for weight, _ in self._state.link.weights()}
            for name, x in named.items():
                if not trained.isdisjoint(map(id, _leaves(x))):
                    raise Error(
                        f"The optimizer trains the argument {name}, or what it is computed from, "
                        "but a step gives its arguments no gradient. Make that a parameter of the "
                        "model and use it in `forward`, or detach the argument.",
                        current_origin({}).source,
                    )
        if self._batching.is_whole:  # the trace knows of a tensor that is given twice
            named = dict({id(x): (k, x) for k, x in reversed(named.items())}.values())
        arrays = {name: self._frontend.to_numpy(x) for name, x in named.items()}
        written = [self._names[i] for i in self._written_arguments]
        for name, array in arrays.items():
            for other in self._memory.sharing(array):
                if name in written or other in self._changed:
                    raise overlap_error(*(name, other)[:: 1 if name in written else -1])
        if written:
            Memory(arrays).require_apart(written)

    def _repeat_effects(self, outputs: dict[str, NDArray], tensors: list[Tensor]) -> None:
        batching, now, made = self._batching, self.effects.reads.now, dict[Any, Tensor]()

        def real(stored: Stored, turn: int) -> Tensor:
            if stored.base is not None and (
                batching.is_whole or not (stored.carried or isinstance(stored.base, int))
            ):
                base = tensors[stored.base] if isinstance(stored.base, int) else now(stored.base)
                if stored.view is None:
                    return base
                shape, strides, offset = stored.view
                return base.detach().as_strided(shape, strides, base.storage_offset() + offset)
            if stored.carried in self._carried and turn < 0:
                array = self._binding.arrays[stored.carried].copy()
            else:
                array = self._by_micro_batch(outputs[stored.output], stored.output)[
                    max(turn, 0), ...
                ]
            if stored.is_number:
                return array.item()
            tensor = self._frontend.from_numpy(np.asarray(array) if stored.is_on_host else array)
            return self._frontend.library.nn.Parameter(tensor) if stored.is_parameter else tensor

        for write in self.effects.writes:
            if batching.is_whole or not write.is_to_copy:  # a micro-batch's containers are its own
                period = batching.accumulation * batching.replicas if write.is_in_update else 1
                turns = range(0, batching.micro_batches, period)
                for turn in turns if write.manner == "append" else [-1]:
                    keys = [(x.output, turn) for x in write.tensors]
                    made |= {
                        k: real(x, turn)
                        for k, x in zip(keys, write.tensors, strict=True)
                        if k not in made
                    }
                    write.repeat([made[key] for key in keys], now)
        for tensor, flag in self.effects.flags:
            now(tensor).requires_grad_(flag)
        self._sync()
        for effect in self.effects.after_each_call:
            effect()

    def _delivered(self, outputs: dict[str, NDArray], tensors: list[Tensor]) -> Any:
        frontend = self._frontend
        for position, name in self._written_arguments.items():
            new = self._for_each_piece(outputs[name], name).reshape(tensors[position].shape)
            tensors[position].detach().copy_(frontend.from_numpy(new))
        if types := self.loaded.result_types:
            outputs = {
                k: y.astype(types.get(y.dtype, y.dtype), copy=False) for k, y in outputs.items()
            }
        if not self._batching.is_whole:
            outputs = {name: self._joined(outputs[name], name) for name in self.loaded.outputs}
        if self._anchors:
            self.anchored = {
                k: frontend.from_numpy(outputs[name]) for k, name in self._anchors.items()
            }
        results = (wrap(outputs[name]) for name, wrap in self._results)
        return unflatten(self._result_tree, results, self.effects.reads.now)

    def _for_each_piece(self, array: NDArray, name: str) -> NDArray:
        """Of the replicas that share an input, the first."""
        chunks, shape = self._batching.chunks, self._by_micro_batch(array, name).shape[1:]
        rounds = array.reshape(
            self._batching.iterations * self._batching.accumulation, len(chunks), *shape
        )
        return rounds[:, [chunks.index(chunk) for chunk in sorted(set(chunks))]]

    def _joined(self, array: NDArray, name: str) -> NDArray:
        """The micro-batches that are asked for, end to end."""
        period = self.loaded.outputs[name].keeping.period
        if period > 1 and len(array) == self._batching.iterations:  # or the back end has chosen
            array = array[period - 1 :: period].copy()
        count, *shape = self._by_micro_batch(array, name).shape
        return array.reshape(shape if count == 1 else (count * math.prod(shape[:1]), *shape[1:]))

    def _by_micro_batch(self, array: NDArray, name: str) -> NDArray:
        """With one axis in front of those of a micro-batch."""
        front = array.ndim - self.loaded.outputs[name].like.ndim
        return array.reshape(math.prod(array.shape[:front]), *array.shape[front:])


def _on_host(wrap: Callable[[NDArray], Any], array: NDArray) -> Any:
    return wrap(np.asarray(array))


def _last_number(array: NDArray) -> Any:
    return array.flat[-1].item()


def _lies_plainly(x: Tensor) -> bool:
    return bool(x.is_contiguous()) and not x.storage_offset()


def _leaves(x: Tensor) -> Iterator[Tensor]:
    """What its gradient would flow to in eager code."""
    yield x
    waiting = list(seen := {x.grad_fn} - {None})
    while waiting:
        yield getattr(node := waiting.pop(), "variable", None)
        waiting += (new := {before for before, _ in node.next_functions} - seen - {None})
        seen |= new
