"""What recording a model involves, whichever front end it is written for."""

from __future__ import annotations

import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import BoundArguments
from typing import Any, ClassVar

import onnx_ir as ir

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.aliases import Alias, lasting
from tilegrad_compiler.capture.attributes import Read, noting_reads, restored
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.validation import harmless_answer
from tilegrad_compiler.core.dtypes import BOOL, NDArray
from tilegrad_compiler.core.values import Placement, Value, current_interpreter, interpreting, op
from tilegrad_compiler.errors import Error, as_our_error, unsupported_operators
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import GraphValue, origin_of, producer
from tilegrad_compiler.operators.assertions import confirmed
from tilegrad_compiler.training.loss import LossMark

Tensor = Any
"""A tensor of the front end: a real one on the host, or a stand-in for one while recording."""

VALUE_UNKNOWN = (
    "aten::item is only supported in eager mode: this reads a tensor's value, which is not known "
    "while the model is traced. Keep it a tensor (torch.where instead of `if`), or return it and "
    "read it outside the model."
)
tracing_lock = threading.RLock()  # recording patches classes that all threads share
os.register_at_fork(
    before=tracing_lock.acquire,
    after_in_parent=tracing_lock.release,
    after_in_child=tracing_lock.release,
)


@dataclass
class Source:
    """A host tensor that the graph takes as an input."""

    name: str
    host: Tensor
    stand_in: Tensor
    initial: Value
    alias: Alias


def _unmarked(x: Value) -> Value:
    """A checkpoint gives a tensor a new value, but its gradient is still that of all its uses."""
    marker = producer(x, "Checkpoint")
    return _unmarked(marker.inputs[0]) if marker and marker.inputs[0] else x


class Recorder(ABC):
    tensor_type: ClassVar[type]
    module_type: ClassVar[type]

    def __init__(self, model: Any) -> None:
        self.builder = GraphBuilder()
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.state: dict[int, Source] = {}
        """Parameters, buffers and every other host tensor that was used, by identity."""
        self.losses: list[LossMark] = []
        self.hooks: dict[Value, dict[Any, Callable[[Tensor], Tensor | None]]] = {}
        self.reads: list[Read] = []
        self.unsupported: dict[str, str] = {}
        self.checks: list[Value] = []
        """Values that a step must compute, because doing so fails if a condition is broken."""
        self.update_conditions: dict[Value, Value] = {}
        self.reads_strides = False
        self.placement: Placement | None = Placement()
        """None after a block has ended."""
        self.excluded_paths: Sequence[str] = ()
        self.names_have_modules = True
        self.hints: tuple[tuple[str, Any], ...] = ()
        self._sharing: dict[Alias, tuple[Alias, int]] = {}
        self._paths = {id(module): path for path, module in self.modules.items()}

    @abstractmethod
    def type_of(self, tensor: Tensor) -> Value: ...

    @abstractmethod
    def stand_in(self, value: Value, like: Tensor | None = None) -> Tensor:
        """A tensor that holds `value`, and needs a gradient if `like` does."""

    @abstractmethod
    def alias_of(self, tensor: Tensor) -> Alias: ...

    @abstractmethod
    def intercepting(self) -> AbstractContextManager[None]:
        """While this lasts, operators on tensors reach the builder."""

    @abstractmethod
    def gradient_mode(self, enabled: bool) -> AbstractContextManager[Any]: ...

    def prepare(self, call: BoundArguments) -> None:  # noqa: B027
        """Does to the model what must last beyond the recording."""

    def differentiable(self, value: Value) -> Tensor:
        """A stand-in that the front end takes for the result of trainable weights."""
        return self.stand_in(op.Identity(value))

    def hooks_of(self, host: Tensor) -> dict[Any, Any]:
        return dict(host._backward_hooks or {})

    def check_gradient_paths(self, loss: Value) -> None:  # noqa: B027
        """Refuses what would change the gradients and was not recorded."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Puts stand-ins into the model, and leaves it as it was."""
        modules = self.modules.values()
        token = active_recorder.set(self)
        try:
            with tracing_lock, restored(modules), interpreting(self.builder), self.intercepting():
                members = list(self._members())
                for name, table, key in members:
                    table[key] = self.state_of(table[key], name).stand_in
                before = [table[key] for _, table, key in members]
                with noting_reads(self.module_type, modules) as self.reads:
                    yield
                pairs = zip(members, before, strict=True)
                changes = [(name, old, table.get(key)) for (name, table, key), old in pairs]
                of_parameters = {id(module._parameters) for module in modules}
                names = {name for name, table, _ in members if id(table) in of_parameters}
                self._follow_assignments(changes, names)
                self._check_attributes()
                self._check_new_parameters([*before, *(new for _, _, new in changes)])
        except Error as error:
            self.raise_unsupported()  # the likelier cause
            error.location = error.location or str(self.builder.origin)
            raise
        except Exception as error:  # such as PyTorch's complaint about a shape
            raise as_our_error(error) from error.__cause__
        finally:
            active_recorder.reset(token)
        self.raise_unsupported()

    def raise_unsupported(self) -> None:
        if self.unsupported:
            raise unsupported_operators(self.unsupported) from None

    def locate(self, outside_blocks: bool = False) -> None:
        """Attributes the next nodes to the running line."""
        before, origin = self.builder.origin, current_origin(self._paths, self.excluded_paths)
        if before.phase != "forward":  # a hook or custom backward stays with its forward step
            self.builder.origin = before._replace(module=origin.module, source=origin.source)
        elif self.placement is None and not outside_blocks:
            raise Error(
                "No active Block: put this line in one, as the lines before it are.", str(origin)
            )
        else:
            self.builder.origin = origin._replace(
                placement=self.placement or before.placement, hints=self.hints
            )

    def add_hint(self, node: ir.Node, key: str, value: Any) -> None:
        origin = origin_of(node)
        node.meta["origin"] = origin._replace(
            hints=tuple({**dict(origin.hints), key: value}.items())
        )

    def hint_producer(self, tensor: Tensor, key: str, value: Any) -> None:
        """Hints the nearest product, convolution or lookup before a tensor."""
        x = self.read(tensor)
        waiting = deque([x.source] if isinstance(x, GraphValue) else [])
        seen = set(waiting)
        while waiting:
            if node := waiting.popleft().producer():
                if node.op_type.startswith(("Conv", "Gemm", "MatMul", "Gather", "Scatter")):
                    return self.add_hint(node, key, value)
                waiting += (new := [x for x in node.inputs if x and x not in seen])
                seen.update(new)
        return None

    def source(self, host: Tensor, name: str) -> Source:
        value = self.builder.input(name, self.type_of(host))
        stand_in = self.stand_in(value, like=host)
        return Source(
            str(value.source.name), host, stand_in, value, lasting(self.alias_of(stand_in))
        )

    def state_of(self, host: Tensor, name: str = "captured") -> Source:
        if id(host) not in self.state:
            self.state[id(host)] = source = self.source(host, name)
            if hooks := self.hooks_of(host):
                self.hooks[source.initial] = hooks
        return self.state[id(host)]

    def read(self, tensor: Tensor) -> Value:
        return self.alias_of(tensor).read()

    def elements(self, tensor: Tensor) -> NDArray:
        """For Python code that reads a tensor, which it may if that is the same in every step."""
        if (data := current_interpreter().known(self.read(tensor))) is None:
            self.locate()
            raise Error(VALUE_UNKNOWN)
        return data

    def scalar(self, tensor: Tensor) -> Any:
        """A read that only guards a `raise` gets the other answer, which each step then checks."""
        if (
            current_interpreter().known(self.read(tensor)) is None
            and (answer := harmless_answer()) is not None
        ):
            self.expect(tensor, answer)
            return answer
        return self.elements(tensor).item()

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

    def mark_loss(self, tensor: Tensor, explicit: bool) -> None:
        self.locate(outside_blocks=True)
        self.losses.append(LossMark(self.read(tensor), explicit, str(self.builder.origin)))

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
        with self.gradient_mode(differentiable):
            found = self.builder.backward(seeds, list(map(_unmarked, wrt)), hooks)
        self.builder.origin = origin
        return {x: g for x in wrt if (g := found.get(_unmarked(x)))}

    def _run_hooks(self, values: Sequence[Value], gradient: Value) -> Value:
        tensor = self.stand_in(gradient)
        for hook in [hook for value in values for hook in self.hooks[value].values()]:
            if (result := hook(tensor)) is not None:
                tensor = result
        if repr(changed := self.read(tensor)) != repr(gradient):
            raise Error(f"A hook turned a gradient of {gradient} into {changed}.")
        return changed

    def _members(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for path, module in self.modules.items():
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    if tensor is not None:
                        yield f"{path}.{key}".lstrip("."), table, key

    def _follow_assignments(
        self, members: Iterable[tuple[str, Tensor, Tensor | None]], parameters: set[str]
    ) -> None:
        """A buffer that `forward` assigns anew carries its value to the next step."""
        writes = []
        for name, old, new in members:
            if new is None or repr(self.type_of(new)) != repr(self.type_of(old)):
                kind = "Parameter" if name in parameters else "Buffer"
                how = "removed from" if new is None else "reassigned within"
                raise Error(f"{kind} {name} is {how} the model. It must keep its shape and type.")
            if new is not old:
                self.note_sharing(self.alias_of(old), new)
                writes.append((self.alias_of(old), self.read(new)))
        self._check_sharing()
        for alias, value in writes:  # after all reads, for buffers that trade places
            alias.write(value, with_gradient=False)

    def _check_sharing(self) -> None:
        names = {source.alias: source.name for source in self.state.values()}
        learning = {source.alias for source in self.state.values() if source.host.requires_grad}
        for alias, (other, version) in self._sharing.items():
            pair = {alias, other.root}
            is_updated = pair <= names.keys() and not learning.isdisjoint(pair)
            if len(pair) == 2 and (is_updated or other.root.version > version):
                raise Error(
                    f"{names.get(alias, 'A tensor')} is assigned the memory of "
                    f"{names.get(other.root, 'another')}, and one of them changes later. "
                    "Assign a clone()."
                )

    def _check_new_parameters(self, members: Sequence[Tensor]) -> None:
        known = {id(x) for x in (*members, *(source.host for source in self.state.values()))}
        for name, parameter in self.modules[""].named_parameters():
            if id(parameter) not in known and self.builder.known(self.read(parameter)) is None:
                raise Error(
                    f"`forward` creates the parameter {name}, so every step would create it anew. "
                    "Call the model once before making its optimizer, or use a lazy layer."
                )

    def _check_attributes(self) -> None:
        for table, name, old, module in self.reads:
            if module is None:  # an inner entry, which is listed only if it is unchanged
                continue
            new = table.get(name, module._buffers.get(name))
            if isinstance(new, self.tensor_type):
                changed = new is not old and self.builder.known(self.read(new)) is None
            else:
                changed = isinstance(new, (bool, int, float)) and new != old
            if changed:
                warnings.warn(
                    f"forward reads and then changes {type(module).__name__}.{name}, but it is "
                    "traced once, so every step sees the present value. Keep such state in a "
                    "buffer (register_buffer).",
                    stacklevel=2,
                )
