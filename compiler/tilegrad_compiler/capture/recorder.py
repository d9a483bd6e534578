"""What recording a function involves, whichever front end it is written for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

from tilegrad_compiler.autodiff.walk import upstream
from tilegrad_compiler.capture.aliases import Alias, lasting
from tilegrad_compiler.capture.freedom import Layout, free_layout
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.python.watching import Watcher
from tilegrad_compiler.capture.reading import Reader
from tilegrad_compiler.capture.taken_branches import both, conditions_of_reach
from tilegrad_compiler.capture.validation import harmless_answer
from tilegrad_compiler.core.dtypes import BOOL, NDArray
from tilegrad_compiler.core.values import Origin, Value, current_interpreter, op
from tilegrad_compiler.errors import Error, unsupported_operators
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import producer, steps_of
from tilegrad_compiler.operators.assertions import confirmed

Tensor = Any
"""A tensor of the front end: a real one on the host, or a stand-in for one while recording."""


@dataclass(eq=False)
class Source:
    """A host tensor that the graph takes as an input."""

    name: str
    host: Tensor
    stand_in: Tensor
    initial: Value
    alias: Alias
    layout: Layout | None = None
    """If any size is free."""


class Probe(NamedTuple):
    """Something that the steps depend on, which is in no Python table and must be asked for."""

    name: str
    location: str
    now: Callable[[], object]


class KeptGradients(Protocol):
    def get(self, x: Tensor) -> Tensor | None: ...

    def set(self, x: Tensor, gradient: Tensor | None) -> None: ...

    def backward(
        self,
        seeds: Sequence[tuple[Value, Value]],
        inputs: Sequence[Tensor] | None,
        retains: bool,
        creates: bool,
    ) -> None: ...


def input_name(name: str) -> str:
    return f"{name}_" if name == RANDOM_STATE else name


def _unmarked(x: Value) -> Value:
    """A checkpoint gives a tensor a new value, but its gradient is still that of all its uses."""
    marker = producer(x, "Checkpoint")
    return _unmarked(marker.inputs[0]) if marker and marker.inputs[0] else x


class Recorder(ABC):
    tensor_type: ClassVar[type]
    number_types: ClassVar[tuple[type, ...]] = ()
    """What stands for a Python number that is not known. `read` takes these too."""
    sees_every_look: ClassVar[bool] = False
    """Whether a host tensor becomes state even if only its shape or type is asked for."""
    reader: Reader

    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self.arguments: list[Source] = []
        self.state: dict[int, Source] = {}
        """Every other host tensor that is used, by identity."""
        self.sources: dict[int, Source] = {}
        """Both kinds, by the identity of the stand-in."""
        self.leaves: KeptGradients | None = None
        """Where `backward` may be called, and `.grad` is kept."""
        self.update_by_formula: Callable[[Any], bool] = lambda optimizer: False
        """Records the update of an optimizer that has a formula, where that can be done."""
        self.hooks: dict[Value, dict[Any, Callable[[Tensor], Tensor | None]]] = {}
        self.watcher = Watcher(self.tensor_type, self.number_types)
        self.probes: list[Probe] = []
        self.after_each_call: list[Callable[[], object]] = []
        self.unsupported: dict[str, str] = {}
        self.checks: list[Value] = []
        """Values that a step must compute, because doing so fails if a condition is broken."""
        self.update_conditions: dict[Value, Value] = {}
        self.reads_offsets = False
        self.caller_names: Mapping[int, str] = {}
        """What origins call the objects whose methods run, by identity."""
        self.excluded_paths: Sequence[str] = ()
        self.pinned_origin: Origin | None = None
        """For code that another tracer has written, whose own lines say nothing."""
        self.annotate: Callable[[Origin], Origin] = lambda origin: origin
        self._sharing: dict[Alias, tuple[Alias, int]] = {}

    @abstractmethod
    def type_of(self, tensor: Tensor) -> Value: ...

    @abstractmethod
    def array_of(self, host: Tensor) -> NDArray: ...

    @abstractmethod
    def stand_in(
        self, value: Value, like: Tensor | None = None, layout: Layout | None = None
    ) -> Tensor:
        """A tensor that holds `value`, and needs a gradient if `like` does."""

    @abstractmethod
    def is_stand_in(self, candidate: Any) -> bool: ...

    @abstractmethod
    def is_parameter(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def make_real(self, stand_in: Tensor, elements: NDArray) -> None:
        """In place, once the recording has ended."""

    @abstractmethod
    def alias_of(self, tensor: Tensor) -> Alias: ...

    @abstractmethod
    def intercepting(self) -> AbstractContextManager[None]:
        """While this lasts, operators on tensors reach the builder."""

    @abstractmethod
    def gradient_mode(self, enabled: bool) -> AbstractContextManager[Any]: ...

    @property
    def device(self) -> Any:
        """The front end's name for the GPU that tensors are on, if any are."""
        return None

    def is_left_on_host(self, tensor: Tensor) -> bool:
        """Although others are on a GPU."""
        return False

    def paused(self) -> AbstractContextManager[Any]:
        """While this lasts, a look at a tensor's traits leaves no mark."""
        return nullcontext()

    def view_in(self, tensor: Tensor, base: Tensor) -> tuple[Any, Any, int] | None:
        """The shape, strides and offset by which it shows the storage of `base`, if it does."""
        return None

    def differentiable(self, value: Value) -> Tensor:
        """A stand-in that the front end takes for the result of trainable weights."""
        return self.stand_in(op.Identity(value))

    def gradient_tensor(self, g: Value, differentiable: bool) -> Tensor:
        with self.gradient_mode(differentiable):
            return self.differentiable(g) if differentiable else self.stand_in(op.StopGradient(g))

    @abstractmethod
    def gradient_on(self, host: Tensor) -> Tensor | None:
        """Its real `.grad`."""

    @abstractmethod
    def gradient_keepers(self) -> list[Tensor]:
        """The stand-ins whose `.grad` a backward pass fills."""

    def hooks_of(self, host: Tensor) -> dict[Any, Any]:
        return dict(host._backward_hooks or {})

    def check_gradient_paths(self, root: Value) -> None:  # noqa: B027
        """Refuses what would change the gradients and was not recorded."""

    def finish(self) -> None:  # noqa: B027
        """Sees to what can only be judged when the function has returned."""

    def raise_unsupported(self) -> None:
        if self.unsupported:
            raise unsupported_operators(self.unsupported) from None

    def here(self) -> Origin:
        return self.pinned_origin or current_origin(self.caller_names, self.excluded_paths)

    def depend_on(self, name: str, now: Callable[[], object]) -> None:
        self.probes.append(Probe(name, str(self.here()), now))

    def locate(self) -> None:
        """Attributes the next nodes to the running line."""
        before, origin = self.builder.origin, self.here()
        if before.phase == "forward":
            self.builder.origin = self.annotate(origin)
        else:  # a hook or custom backward stays with its forward step
            self.builder.origin = before._replace(module=origin.module, source=origin.source)

    def source(self, host: Tensor, name: str, free: Mapping[int, str] = {}) -> Source:
        like, layout = self.type_of(host), None
        if free:
            with self.paused():
                layout = free_layout(host.shape, host.stride(), free, self.builder.assumptions)
            like = Value(layout.shape, like.dtype)
        value = self.builder.input(input_name(name), like)
        stand_in = self.stand_in(value, host, layout)
        alias = lasting(self.alias_of(stand_in))
        source = Source(str(value.source.name), host, stand_in, value, alias, layout)
        return self.sources.setdefault(id(stand_in), source)

    def state_of(self, host: Tensor, name: str = "") -> Source:
        if id(host) not in self.state:
            name = name or self.watcher.reach.paths.get(id(host), "captured")
            self.state[id(host)] = source = self.source(host, name)
            self.carry_hooks(source, name)
        return self.state[id(host)]

    def carry_hooks(self, source: Source, name: str) -> None:
        """For a tensor whose gradient ends in the step."""
        if hooks := self.hooks_of(source.host):
            self.hooks[source.initial] = hooks
            self.watcher.add_root(tuple(hooks.values()), f"the hooks of {name}")

    def given(self, value: Value) -> NDArray | None:
        """The host's elements for an input."""
        sources = (*self.arguments, *self.state.values())
        return next((self.array_of(x.host) for x in sources if x.initial is value), None)

    def read(self, tensor: Tensor) -> Value:
        return self.alias_of(tensor).read()

    def elements(self, tensor: Tensor) -> NDArray:
        """For Python code that reads a tensor."""
        return self.reader.elements(self.read(tensor))

    def truth(self, tensor: Tensor) -> bool:
        """A read that only guards a `raise` gets the other answer, which each step then checks."""
        value = self.read(tensor)
        if current_interpreter().known(value) is None and (answer := harmless_answer()) is not None:
            self.expect(tensor, answer)
            return answer
        return self.reader.truth(value)

    def scalar(self, tensor: Tensor) -> Any:
        value = self.read(tensor)
        if value.dtype == BOOL:
            return self.truth(tensor)
        if self.number_types and self.reader.may_stay_symbol(value):
            return self.number(value.reshape())
        return self.elements(tensor).item()

    def number(self, value: Value) -> Any:
        """One of `number_types`, which holds a scalar."""
        raise NotImplementedError

    def count(self, value: Value) -> Any:
        """A `number` for an integer that is unlikely to become a size."""
        return self.number(value)

    def expect(
        self, tensor: Tensor, truth: bool, complaint: str = "the model's own check failed."
    ) -> None:
        condition = self.read(tensor).cast(BOOL)
        self.checks.append(confirmed(condition if truth else ~condition, complaint))

    def use_only_if(self, weight: Tensor, condition: Value) -> None:
        """For a weight that eager code skips in some steps, where it then gets no update."""
        key = self.read(weight)
        earlier = self.update_conditions.get(key)
        self.update_conditions[key] = earlier | condition if earlier else condition

    def note_sharing(self, alias: Alias, assigned: Tensor) -> None:
        """In eager code the two are now one piece of memory. In the graph, they are not."""
        other = self.alias_of(assigned)
        self._sharing[alias] = other, other.root.version

    def check_sharing(self) -> None:
        names = {source.alias: source.name for source in self.state.values()}
        learning = {x.alias for x in self.state.values() if x.stand_in.requires_grad}
        for alias, (other, version) in self._sharing.items():
            pair = {alias, other.root}
            is_updated = pair <= names.keys() and not learning.isdisjoint(pair)
            if len(pair) == 2 and (is_updated or other.root.version > version):
                raise Error(
                    f"{names.get(alias, 'A tensor')} is assigned the memory of "
                    f"{names.get(other.root, 'another')}, and one of them changes later. "
                    "Assign a clone()."
                )

    def gradients(
        self,
        seeds: Sequence[tuple[Value, Value]],
        wrt: Sequence[Value],
        differentiable: bool = False,
    ) -> dict[Value, Value]:
        """Appends a backward pass, and records hooks and custom backward functions on the way."""
        origin, hooked = self.builder.origin, dict[Value, list[Value]]()
        for value in self.hooks:
            hooked.setdefault(_unmarked(value), []).append(value)
        hooks = {x: partial(self._run_hooks, values) for x, values in hooked.items()}
        with self.gradient_mode(differentiable), self.watcher.running(False):
            found = self.builder.backward(seeds, list(map(_unmarked, wrt)), hooks)
        self.builder.origin = origin
        return {x: g for x in wrt if (g := found.get(_unmarked(x)))}

    def conditions_of(self, root: Value, weights: Iterable[Value]) -> dict[Value, Value]:
        """For the weights that get a gradient from `root` in some steps only."""
        with self.builder.attributing(Origin(phase="backward")):
            reach = conditions_of_reach(steps_of(self.builder.graph), root)
            pairs = ((x, both(reach.get(x), self.update_conditions.get(x))) for x in weights)
            return {x: condition for x, condition in pairs if condition}

    def reaching(self, roots: Sequence[Value], found: dict[Value, Value]) -> dict[Value, Value]:
        """Without the gradients that eager code would not have in this call."""
        conditions = [self.conditions_of(root, found) for root in roots]
        if not any(conditions):
            return found
        sources = [upstream(steps_of(self.builder.graph), [root]) for root in roots]
        return {
            x: g
            for x, g in found.items()
            if any(
                x in reached and (x not in only_if or self.reader.truth(only_if[x]))
                for reached, only_if in zip(sources, conditions, strict=True)
            )
        }

    def _run_hooks(self, values: Sequence[Value], gradient: Value) -> Value:
        tensor = self.stand_in(gradient)
        for hook in [hook for value in values for hook in self.hooks[value].values()]:
            with self.watcher.running(True):
                if (result := hook(tensor)) is not None:
                    tensor = result
        if repr(changed := self.read(tensor)) != repr(gradient):
            raise Error(f"A hook turned a gradient of {gradient} into {changed}.")
        return changed
