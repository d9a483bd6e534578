"""The fake tensors that stand in for PyTorch's while it is recorded, and what each holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from tilegrad_compiler.capture.aliases import Alias, lasting
from tilegrad_compiler.capture.freedom import Layout, plain_layout
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.built_ins import FOR_SYMBOLS
from tilegrad_compiler.capture.pytorch.chance import Chance
from tilegrad_compiler.capture.pytorch.counts import Count
from tilegrad_compiler.capture.pytorch.devices import HOST, Devices
from tilegrad_compiler.capture.pytorch.layouts import laid_out_like
from tilegrad_compiler.capture.pytorch.numbers import SYMBOLIC, Real, dim_of, integer_of, sym_int
from tilegrad_compiler.capture.pytorch.shared_arrays import SharedArray
from tilegrad_compiler.capture.pytorch.twins import computed_from, is_symbolic, laid_out, layout_of
from tilegrad_compiler.capture.pytorch.types import TORCH_TYPES, from_numpy, numpy_type, to_numpy
from tilegrad_compiler.capture.recorder import Recorder, Source, input_name
from tilegrad_compiler.capture.strides import Copies
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, NDArray
from tilegrad_compiler.core.shapes import fixed, has_symbols, with_symbols
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.errors import Error


class DataUse(NamedTuple):
    next_node: int
    """The number of the first autograd node after it."""
    changes: Callable[[torch.Tensor], bool]
    location: str


class StandIns(Recorder):
    tensor_type, number_types, sees_every_look = torch.Tensor, SYMBOLIC, True
    calls: AbstractContextManager[Any]
    """The function mode."""

    def __init__(self) -> None:
        super().__init__()
        self.builder.default_float = numpy_type(torch.get_default_dtype())
        self.is_paused = self.has_symbols = False
        self.copies, self.watcher.builtins = Copies(), FOR_SYMBOLS
        self.data_uses: list[DataUse] = []
        self.wants_zeros: dict[Any, bool] = {}
        """By a custom function's context: whether an unused output's gradient is zeros, or None."""
        self.running_backward: tuple[Any, dict[int, Value]] | None = None
        """The context of the custom backward that is being recorded, and its outputs."""
        self.suspended_paths: dict[Alias, Value] = {}
        """Where a leaf's gradient went before `requires_grad` was turned off."""
        self.chance = Chance(self)
        self.shared_arrays: dict[Alias, list[SharedArray]] = {}
        """By the root of the tensor."""
        self.gradient_fault: Error | None = None
        """What is to be raised if a gradient is asked for."""
        self.run_in_this_pass: set[object] = set()
        """The checkpointed functions that the present backward pass has reached."""
        self._aliases: dict[int, tuple[torch.Tensor, Alias]] = {}
        self.devices = Devices(self._aliases.keys)
        self._hosts: dict[int, torch.Tensor] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Operators still give fake results, but are not recorded."""
        was, self.is_paused = self.is_paused, True
        try:
            with private.without_function_modes(), self.watcher.running(False):
                yield
        finally:
            self.is_paused = was

    def gradient_mode(self, enabled: bool) -> AbstractContextManager[Any]:
        return torch.set_grad_enabled(enabled)

    def type_of(self, tensor: torch.Tensor) -> Value:
        with private.without_function_modes():
            if torch.nn.parameter.is_lazy(tensor):
                raise Error("A lazy layer has no weights yet. Call it eagerly first, or remove it.")
            if tensor.layout != torch.strided or tensor.is_nested:
                raise Error("Sparse and nested tensors are not supported. Use to_dense().")
            return Value(tuple(map(dim_of, tensor.shape)), numpy_type(tensor.dtype))

    def array_of(self, host: torch.Tensor) -> NDArray:
        with private.without_function_modes(), private.without_dispatch_modes():
            return to_numpy(host)

    def stand_in(
        self, value: Value, like: torch.Tensor | None = None, layout: Layout | None = None
    ) -> torch.Tensor:
        with self.paused(), private.outside_transforms():
            shape, dtype = with_symbols(settled, value.shape), TORCH_TYPES[value.dtype]
            if layout or has_symbols(shape):
                fake = laid_out(layout or plain_layout(shape), dtype)
                self.has_symbols |= is_symbolic(fake)
            elif like is None:
                fake = torch.empty(shape, dtype=dtype, device="cpu")
            else:  # the strides decide where `contiguous` and `reshape` copy
                fake = torch.empty_strided(shape, like.stride(), dtype=dtype, device="cpu")
            if like is not None:
                fake.requires_grad_(like.requires_grad)
            if isinstance(like, torch.nn.Parameter):
                private.mark_as_parameter(fake)
        self.bind(fake, Alias(value))
        if like is not None:
            self.devices.place(fake, self.devices.of(like))
        return fake

    @property
    def device(self) -> Any:
        return self.devices.gpu

    def is_left_on_host(self, tensor: Any) -> bool:
        return bool(
            self.device and isinstance(tensor, torch.Tensor) and self.devices.of(tensor) == HOST
        )

    def number(self, value: Value) -> Any:
        with self.paused():
            self.has_symbols = True
            if value.dtype not in FLOATS:
                return sym_int(integer_of(value).dim)
            wide = op.StopGradient(value).cast(FLOAT64)
            return torch.SymFloat(Real(lambda: wide))

    def count(self, value: Value) -> Any:
        self.has_symbols = True
        return torch.SymInt(Count(lambda: value))

    def gradient_on(self, host: torch.Tensor) -> torch.Tensor | None:
        with private.without_function_modes():
            return host.grad if host.is_leaf else None

    def gradient_keepers(self) -> list[torch.Tensor]:
        with self.paused():
            tensors = (x for x, _ in self._aliases.values() if x.requires_grad)
            return [x for x in tensors if x.retains_grad or private.node_of(x) is None]

    def read(self, tensor: Any) -> Value:
        if type(tensor) in SYMBOLIC:
            value: Value = tensor.node.value()
            return value
        if (value := super().read(tensor)).shape[-1:] == (2,):
            self.type_of(tensor)  # which refuses a complex one, whose pairs these may be
        return value

    def state_of(self, host: torch.Tensor, name: str = "") -> Source:
        """A complex table, unlike an argument or a weight, can be an input: as its pairs."""
        if id(host) in self.state:
            return self.state[id(host)]
        with self.paused():
            if host.dtype.is_complex and not (host.requires_grad or host.is_conj()):
                name = name or self.watcher.reach.paths.get(id(host), "captured")
                like = Value((*host.shape, 2), numpy_type(host.dtype.to_real()))
                value, fake = self.builder.input(input_name(name), like), laid_out_like(host)
                self.bind(fake, alias := lasting(Alias(value)))
                self.state[id(host)] = Source(str(value.source.name), host, fake, value, alias)
        return super().state_of(host, name)

    def is_stand_in(self, candidate: Any) -> bool:
        return issubclass(type(candidate), (private.FakeTensor, *SYMBOLIC))

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def make_real(self, stand_in: torch.Tensor, elements: NDArray) -> None:
        real = from_numpy(elements.copy()).requires_grad_(
            stand_in.is_leaf and stand_in.requires_grad
        )
        private.become(
            stand_in, real, torch.nn.Parameter if self.is_parameter(stand_in) else torch.Tensor
        )

    def view_in(self, tensor: torch.Tensor, base: torch.Tensor) -> tuple[Any, Any, int] | None:
        with self.paused():
            is_view = private.share_storage(tensor, base) and tensor.dtype == base.dtype
            if is_view and is_symbolic(tensor):
                layout = Layout(*(with_symbols(fixed, part) for part in layout_of(tensor)))
                return layout.shape, layout.strides, fixed(layout.offset)
            return (
                (tensor.shape, tensor.stride(), int(tensor.storage_offset())) if is_view else None
            )

    def differentiable(self, value: Value) -> torch.Tensor:
        fake = self.stand_in(value)
        with self.paused():  # a clone is no leaf, so it can be written to
            leaf = fake.requires_grad_(fake.is_floating_point())
            fake = (
                computed_from([leaf], [self.stand_in(value)])[0]
                if is_symbolic(leaf)
                else leaf.clone()
            )
        self.bind(fake, Alias(op.Identity(value)))
        return fake

    def finish(self) -> None:
        for source in (*self.arguments, *self.state.values()) if self.has_symbols else ():
            self.copies.note_use(source.alias.root)

    def bind(self, fake: torch.Tensor, alias: Alias) -> None:
        self._aliases[id(fake)] = fake, alias  # holding the tensor keeps its id unique

    def holder_of(self, alias: Alias) -> torch.Tensor:
        return next(fake for fake, own in self._aliases.values() if own is alias)

    def aliases(self) -> list[Alias]:
        return [alias for _, alias in self._aliases.values()]

    @property
    def tensor_count(self) -> int:
        return len(self._aliases)

    def tensors_since(self, count: int) -> list[torch.Tensor]:
        """Without the weights that were first used since."""
        latest = islice(reversed(self._aliases.values()), self.tensor_count - count)
        return [x for x, _ in latest if id(x) not in self.sources]

    def share(self, tensor: torch.Tensor, array: NDArray) -> None:
        shared = SharedArray(tensor, self.alias_of(tensor), array, str(self.here()))
        self.shared_arrays.setdefault(shared.alias.root, []).append(shared)

    def follow_arrays(self, root: Alias) -> None:
        for shared in self.shared_arrays.get(root, ()):
            if (next_node := shared.follow()) is not None:
                changes = partial(private.share_storage, shared.tensor)
                self.data_uses.append(DataUse(next_node, changes, shared.location))

    def alias_of(self, tensor: torch.Tensor) -> Alias:
        if self.running_backward:  # second derivatives pass through a saved output's detached copy
            context, outputs = self.running_backward
            with private.without_function_modes():
                if tensor.grad_fn is context:
                    return Alias(outputs[tensor.output_nr])
        entry = self._aliases.get(id(self.faked(tensor)))
        if entry is None:
            raise Error("A tensor from an earlier trace was used. Don't keep tensors of `forward`.")
        self.follow_arrays(entry[1].root)
        self.copies.note_use(entry[1].root)
        return entry[1]

    def faked(self, node: Any) -> Any:
        """Replaces host tensors, or a weight that a closure holds would become a constant."""
        return self.each_tensor(node, self._fake)

    def each_tensor(self, node: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
        if isinstance(node, torch.Tensor):
            return convert(node)
        if type(node) in (tuple, list):
            return type(node)(self.each_tensor(item, convert) for item in node)
        if type(node) is dict:
            return {key: self.each_tensor(item, convert) for key, item in node.items()}
        return node

    def hooks_of(self, host: torch.Tensor) -> dict[Any, Any]:
        with private.without_function_modes():
            if private.has_accumulation_hooks(host):
                self.unsupported["register_post_accumulate_grad_hook"] = "a parameter"
            return super().hooks_of(host)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, private.FakeTensor) or private.is_transformed(tensor):
            return tensor
        stand_in: torch.Tensor = self.state_of(tensor).stand_in
        self._hosts[id(stand_in)] = tensor
        return stand_in

    def unfaked(self, result: Any) -> Any:
        """Gives a host tensor back where an operator returns it, so that it stays itself."""
        return self._hosts.get(id(result), result)
