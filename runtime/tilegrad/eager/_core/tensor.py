"""The tensor: a numpy array and its place in the autograd graph. `_ops` adds the operators."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tilegrad.eager._core import types
from tilegrad.eager._core.context import tracing
from tilegrad.eager._core.nodes import (
    AccumulateGrad,
    AsStridedBackward0,
    CopySlices,
    Edge,
    Hooks,
    Node,
    RemovableHandle,
)
from tilegrad.eager._core.numbers import shown
from tilegrad.eager._core.strides import address, positions_in
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.shapes import axis_of, fixed_shape
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error, InvalidTypeError, OutOfRangeError

if TYPE_CHECKING:
    from tilegrad_compiler.capture.aliases import Alias

Kind = TypeVar("Kind", bound="Tensor")


class Writes:
    """Counts the writes to a storage, for all the tensors that share it."""

    count = 0


class Tensor:
    """An array with a place in the autograd graph. `Tensor(...)` takes data or a size."""

    _array: NDArray
    """While a model is traced, this has the layout in that call, and `_alias` the elements."""
    _alias: Alias | None = None
    _writes: Writes
    _node: Node | None = None
    _output = 0
    _requires_grad = False
    _accumulator: weakref.ref[AccumulateGrad] | None = None
    _grad: Tensor | None = None
    _backward_hooks: Hooks | None = None
    _post_accumulate_grad_hooks = None  # which guards ask any library's tensors for
    _viewed: Tensor | None = None
    _viewed_at = 0
    _is_opaque = False
    """For a view that autograd did not see being taken, and so cannot write through."""

    __array_priority__ = 1000
    device = types.device()
    is_cpu, is_cuda, is_sparse = True, False, False

    def __hash__(self) -> int:
        return id(self)

    @property
    def shape(self) -> types.Size:
        """The size of each dimension."""
        if self._alias is None:
            return types.Size(self._array.shape)
        return types.Size(map(shown, self._alias.value.shape))

    @property
    def _type(self) -> Value:
        """Layers ask this. One that named `_array` would have its elements guarded."""
        return Value((self._alias.value if self._alias else self._array).shape, self._array.dtype)

    @property
    def dtype(self) -> types.dtype:
        """The element type."""
        return types.DTYPES[self._array.dtype]

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._array.ndim

    def dim(self) -> int:
        """The number of dimensions."""
        return self._array.ndim

    def size(self, dim: int | None = None) -> Any:
        """The size of one dimension, or else the whole shape."""
        return self.shape if dim is None else self.shape[self._axis(dim)]

    def stride(self, dim: int | None = None) -> Any:
        """How many elements apart neighbours lie in storage, along one dimension or each."""
        self._fix_layout()
        strides = tuple(stride // self._array.itemsize for stride in self._array.strides)
        return strides if dim is None else strides[self._axis(dim)]

    def numel(self) -> int:
        """The number of elements."""
        return self.shape.numel() if self._alias else self._array.size

    def element_size(self) -> int:
        """The bytes of one element."""
        return self._array.itemsize

    @property
    def nbytes(self) -> Any:
        """The size of its elements together."""
        return self.numel() * self._array.itemsize

    def data_ptr(self) -> int:
        """The address of the first element."""
        return address(self._array)

    def is_floating_point(self) -> bool:
        """Whether the elements are floats."""
        return self._array.dtype in FLOATS

    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order, without gaps."""
        if self._viewed is not None:
            self._fix_layout()
        return self._array.flags.c_contiguous

    def _fix_layout(self) -> None:
        """Before `_array` is asked, which knows it for the sizes of one call alone."""
        for x in (self, self._base):
            if x is not None and x._alias:
                fixed_shape(x._alias.value.shape)

    def is_set_to(self, tensor: Tensor) -> bool:
        """Whether the two are the same elements of the same storage."""
        a, b = self._array, tensor._array
        return a is b or (address(a), a.shape, a.strides) == (address(b), b.shape, b.strides)

    ndimension, nelement = dim, numel

    def __len__(self) -> int:
        if not self.ndim:
            raise InvalidTypeError("len() of a 0-d tensor")
        return int(self.shape[0]) if self._alias else len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise InvalidTypeError("iteration over a 0-d tensor")
        return (self[i] for i in range(len(self)))

    @property
    def grad_fn(self) -> Node | None:
        """The node that differentiates the call that made this, or None for a leaf."""
        if self._viewed is not None and not self._is_opaque:
            self._follow_base()
        return self._node

    @property
    def output_nr(self) -> int:
        """Which output of its `grad_fn` this is."""
        return self._output if self.grad_fn else 0

    @property
    def is_leaf(self) -> bool:
        """Whether autograd knows of no call that made this."""
        return self.grad_fn is None

    @property
    def requires_grad(self) -> bool:
        """Whether a backward pass finds a gradient for this, or passes through it."""
        return self._requires_grad or self.grad_fn is not None

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that backward passes have left here, or None."""
        return mode.gradient_of(self) if (mode := tracing.get()) else self._grad

    @grad.setter
    def grad(self, new: Tensor | None) -> None:
        if not isinstance(new, Tensor | None):
            raise InvalidTypeError(f"grad must be a Tensor or None, not {type(new).__name__}")
        if new is self:
            raise Error("A tensor cannot be its own grad.")
        if new is not None and (new.shape, new.dtype) != (self.shape, self.dtype):
            raise Error(
                f"The grad of a {self.dtype}{list(self.shape)} must have its size and type, and "
                f"this is a {new.dtype}{list(new.shape)}."
            )
        if mode := tracing.get():
            mode.set_gradient(self, new)
        else:
            self._grad = new

    @property
    def retains_grad(self) -> bool:
        """Whether `retain_grad` is in effect."""
        return bool(self._node and self._output in (self._node._retaining or ()))

    def retain_grad(self) -> None:
        """Makes backward passes fill `grad`, although this is no leaf."""
        if not self.requires_grad:
            raise Error("can't retain_grad on Tensor that has requires_grad=False")
        if node := self._node:
            node._retaining = {**(node._retaining or {}), self._output: weakref.ref(self)}
            if mode := tracing.get():
                mode.keeps_gradient(self)

    @property
    def _version(self) -> int:
        return self._writes.count

    @property
    def _base(self) -> Tensor | None:
        base = self._viewed  # which may have been given other storage since
        return base if base is not None and base._writes is self._writes else None

    def _axis(self, dim: int) -> int:
        if not self.ndim:
            raise OutOfRangeError(f"Dimension specified as {dim} but tensor has no dimensions")
        return axis_of(dim, self.ndim)

    def _edge(self) -> Edge | None:
        """Where this tensor's gradient goes."""
        if node := self.grad_fn:
            if self._is_opaque and self._viewed_at != self._writes.count:
                raise Error(
                    f"An output of {node.name()} is a view of an input that has been modified "
                    "inplace, which would bypass the custom backward. Clone that output."
                )
            return node, self._output
        if not self._requires_grad:
            return None
        if not (accumulator := self._accumulator and self._accumulator()):
            accumulator = AccumulateGrad(self)
            self._accumulator = weakref.ref(accumulator)
        return accumulator, 0

    def _set_history(self, node: Node, output: int = 0) -> None:
        """Hooks stay with the old elements, and `retain_grad` moves on to the new."""
        retaining = self._node._retaining if self._node else None
        retains = retaining and retaining.pop(self._output, None)
        self._node, self._output, self._backward_hooks = node, output, None
        if retains:
            self.retain_grad()

    def _rewrite_history(self, edge: Edge) -> None:
        """After a write in place. A view's new history goes through its base."""
        if (base := self._base) is None:
            self._set_history(*edge)
        else:
            base._set_history(CopySlices(base, edge, positions_in(base._array, self._array)))

    def _follow_base(self) -> None:
        if self._viewed_at != self._writes.count:
            self._viewed_at = self._writes.count
            if (base := self._base) is not None and base.requires_grad:
                self._set_history(AsStridedBackward0(base, positions_in(base._array, self._array)))

    def _twin(self, kind: type[Kind]) -> Kind:
        """Another tensor on this storage, without a history."""
        twin = over(self._array, kind)
        twin._writes, twin._alias = self._writes, self._alias
        return twin

    if TYPE_CHECKING:

        def __init__(self, *data_or_size: Any) -> None: ...
        def __getattr__(self, name: str) -> Callable[..., Tensor]: ...
        def __getitem__(self, index: Any) -> Tensor: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __eq__(self, other: Any) -> Tensor: ...  # type: ignore[override]
        def __neg__(self) -> Tensor: ...
        def __invert__(self) -> Tensor: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def item(self) -> Any: ...
        def tolist(self) -> Any: ...
        def numpy(self, *, force: bool = False) -> NDArray: ...
        def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle: ...

        data: Tensor
        T: Tensor
        mT: Tensor

        def _binary(self, other: Any) -> Tensor: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _binary
        __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __rpow__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __xor__ = _binary


def over(array: NDArray, kind: type[Kind] = Tensor) -> Kind:  # type: ignore[assignment]
    """A tensor that has `array` as its storage."""
    tensor = object.__new__(kind)
    tensor._array, tensor._writes = array, Writes()
    return tensor
