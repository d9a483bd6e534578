"""The `.grad` of tensors, in a function that calls `backward` itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilegrad_compiler.autodiff.walk import downstream
from tilegrad_compiler.capture.recorder import Recorder, Source, Tensor
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import producer, steps_of


class Slot(NamedTuple):
    """The `.grad` of a tensor that outlasts the call."""

    owner: Any
    """A host tensor, or the position of an argument."""
    name: str
    """Of the state or the output that is in it. Empty for None."""


class Leaves:
    """A host's `.grad` becomes state only if it is looked at before it is assigned."""

    def __init__(
        self,
        recorder: Recorder,
        before_last_use: Callable[[list[Value]], None] = lambda needed: None,
    ) -> None:
        """`before_last_use` is told what matters to a pass after which no other can follow."""
        self._recorder, self._before_last_use = recorder, before_last_use
        self._held: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._first: dict[int, Tensor | None] = {}
        self.found: list[Slot] = []

    def get(self, x: Tensor) -> Tensor | None:
        recorder, (owner, source) = self._recorder, self._owner(x)
        if id(owner) not in self._held and source:
            state = None
            if (gradient := recorder.gradient_on(source.host)) is not None:
                state = recorder.state_of(gradient, f"{source.name}.grad")
            self.found.append(Slot(self._lasting(owner), state.name if state else ""))
            self._first[id(owner)] = stand_in = state.stand_in if state else None
            self._held[id(owner)] = owner, stand_in
        return self._held.get(id(owner), (None, None))[1]

    def set(self, x: Tensor, gradient: Tensor | None) -> None:
        owner, _ = self._owner(x, makes_state=gradient is not None)
        if gradient is not None:
            ours, theirs = map(self._recorder.type_of, (gradient, x))
            if repr(ours) != repr(theirs):
                raise Error(f"A tensor that is {theirs} cannot have a .grad that is {ours}.")
        self._held[id(owner)] = owner, gradient

    def assigned(self) -> list[tuple[Any, Tensor | None]]:
        """What the call leaves in another state than it found, each after its slot's owner."""
        return [
            (lasting, gradient)
            for key, (owner, gradient) in self._held.items()
            if (lasting := self._lasting(owner)) is not None
            and not (key in self._first and self._first[key] is gradient)
        ]

    def backward(
        self,
        seeds: Sequence[tuple[Value, Value]],
        inputs: Sequence[Tensor] | None,
        retains: bool,
        creates: bool,
    ) -> None:
        recorder = self._recorder
        keepers = recorder.gradient_keepers()
        if inputs:  # those that retain their gradient get it on the way
            with recorder.paused():
                keepers = [x for x in keepers if x.retains_grad]
            active = downstream(
                steps_of(recorder.builder.graph), map(_path_of, map(recorder.read, inputs))
            )
            keepers = [*inputs, *(x for x in keepers if recorder.read(x) in active)]
        targets = {id(x): x for x in keepers}.values()
        paths = [_path_of(recorder.read(x)) for x in targets]
        roots = [y for y, _ in seeds]
        for y in roots:
            recorder.check_gradient_paths(y)
        if not (retains or creates):
            self._before_last_use([*roots, *(g for _, g in seeds), *paths, *recorder.hooks])
        found = recorder.reaching(roots, recorder.gradients(seeds, paths, creates))
        for x, path in zip(targets, paths, strict=True):
            if path in found:
                self._add(x, found[path], creates)

    def _add(self, x: Tensor, g: Value, creates: bool) -> None:
        recorder, (_, source) = self._recorder, self._owner(x)
        with recorder.paused():
            if source and not source.host.is_leaf:
                raise Error(
                    f"{source.name} was computed from weights outside the compiled function, so "
                    "its gradient would be lost. Compute it inside, or detach it."
                )
        if (old := self.get(x)) is None or creates:
            self.set(
                x, recorder.gradient_tensor(g if old is None else recorder.read(old) + g, creates)
            )
        else:
            recorder.alias_of(old).write(op.StopGradient(recorder.read(old) + g), False)

    def _owner(self, x: Tensor, makes_state: bool = True) -> tuple[Tensor, Source | None]:
        """An argument is known by its stand-in, and other tensors of the host as themselves."""
        recorder = self._recorder
        if not recorder.is_stand_in(x):
            return x, recorder.state_of(x) if makes_state else None
        source = recorder.sources.get(id(x))
        is_state = source and recorder.state.get(id(source.host)) is source
        return source.host if source and is_state else x, source

    def _lasting(self, owner: Tensor) -> Any:
        if not self._recorder.is_stand_in(owner):
            return owner
        source = self._recorder.sources.get(id(owner))
        return self._recorder.arguments.index(source) if source else None


def _path_of(x: Value) -> Value:
    """Where the gradients of a leaf's uses meet, however it was written to between them."""
    while (write := producer(x, "StraightThrough")) and write.inputs[1]:
        x = write.inputs[1]
    return x
