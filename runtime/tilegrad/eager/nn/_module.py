"""The base of all layers and models."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from tilegrad.eager._core.context import grad_enabled, no_grad
from tilegrad.eager._core.nodes import Hooks, RemovableHandle
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.conversion import requested_dtype
from tilegrad.eager._ops.interchange import as_tensor
from tilegrad.eager.nn._backward_hooks import call_with_backward_hooks
from tilegrad.eager.nn._parameter import Parameter, clear_gradients
from tilegrad_compiler.errors import (
    Error,
    InvalidTypeError,
    MissingAttributeError,
    MissingMethodError,
    UnknownKeyError,
)

_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
Hook = Callable[..., Any]


class _IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass
class _Hook:
    function: Hook
    with_kwargs: bool

    def __call__(self, module: Module, args: Any, kwargs: Any, *rest: Any) -> Any:
        return self.function(module, args, *([kwargs] if self.with_kwargs else []), *rest)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """Keeps track of the parameters, buffers and modules that are assigned to its attributes."""

    def __init__(self) -> None:
        self.training = True
        self._parameters: dict[str, Parameter | None] = {}
        self._buffers: dict[str, Tensor | None] = {}
        self._modules: dict[str, Any] = {}
        self._non_persistent_buffers_set: set[str] = set()
        self._forward_pre_hooks: dict[Any, Any] = {}
        self._forward_hooks: Hooks = {}
        self._backward_pre_hooks: Hooks = {}
        self._backward_hooks: Hooks = {}

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the result. Call the module itself, so that its hooks run too."""
        raise MissingMethodError(f"{type(self).__name__} is missing the required `forward`.")

    forward: Callable[..., Any] = _missing_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_impl(args, kwargs)

    def _call_impl(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in list(self._forward_pre_hooks.values()):
            if (new := hook(self, args, kwargs)) is not None and hook.with_kwargs:
                args, kwargs = new
            elif new is not None:
                args = new if isinstance(new, tuple) else (new,)
        if (self._backward_hooks or self._backward_pre_hooks) and grad_enabled.get():
            return call_with_backward_hooks(self, partial(self._run, kwargs=kwargs), args)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.forward(*args, **kwargs)
        for hook in list(self._forward_hooks.values()):
            result = result if (new := hook(self, args, kwargs, result)) is None else new
        return result

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` runs before `forward`, and may return other arguments."""
        return RemovableHandle(self._forward_pre_hooks, _Hook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, result)` runs after `forward`, and may return another result."""
        return RemovableHandle(self._forward_hooks, _Hook(hook, with_kwargs), prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_outputs)` may return other gradients for the outputs."""
        return RemovableHandle(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_inputs, grad_outputs)` may return other gradients for the inputs."""
        return RemovableHandle(self._backward_hooks, hook, prepend)

    def _table_of(self, name: str) -> str | None:
        members = object.__getattribute__(self, "__dict__")
        return next((table for table in _MEMBER_TABLES if name in members.get(table, ())), None)

    def __getattr__(self, name: str) -> Any:
        if table := self._table_of(name):
            return vars(self)[table][name]
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __dir__(self) -> list[str]:
        names = (name for table in _MEMBER_TABLES for name in vars(self).get(table, ()))
        return [*super().__dir__(), *filter(str.isidentifier, names)]

    def __setattr__(self, name: str, value: Any) -> None:
        table = self._table_of(name)
        if isinstance(value, (Parameter, Module)):
            own = "_parameters" if isinstance(value, Parameter) else "_modules"
            if table != own and (table or name in vars(self)):
                delattr(self, name)
            table = own
        if table:
            self._register(table, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if table := self._table_of(name):
            del vars(self)[table][name]
            self._non_persistent_buffers_set.discard(name)
        else:
            super().__delattr__(name)

    def _register(self, table: str, name: str, value: Any) -> None:
        kind = {"_parameters": Parameter, "_buffers": Tensor, "_modules": Module}[table]
        if table not in vars(self):
            raise MissingAttributeError(f"cannot assign {name} before the Module.__init__() call")
        if not name or "." in name or (hasattr(self, name) and self._table_of(name) != table):
            raise UnknownKeyError(f"{name!r} is empty, has a dot, or is an attribute already")
        if value is not None and not isinstance(value, kind):
            given = (
                f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
            )
            raise InvalidTypeError(
                f"The member {name!r} takes a {kind.__name__} or None, not {given}."
            )
        vars(self)[table][name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter, or with None reserves its name."""
        self._register("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not trained. If `persistent`, it is in the `state_dict`."""
        self._register("_buffers", name, tensor)
        transient = self._non_persistent_buffers_set
        (transient.discard if persistent else transient.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds a child."""
        self._register("_modules", name, module)

    register_module = add_module

    def get_submodule(self, target: str) -> Any:
        """The module with this dotted name."""
        module = self
        for name in filter(None, target.split(".")):
            if not isinstance(module := getattr(module, name), Module):
                raise MissingAttributeError(f"`{name}` is not an nn.Module")
        return module

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with this dotted name."""
        path, _, name = target.rpartition(".")
        if not isinstance(found := getattr(self.get_submodule(path), name), Parameter):
            raise MissingAttributeError(f"`{name}` is not an nn.Parameter")
        return found

    def named_modules(
        self, memo: set[int] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their dotted names."""
        memo = set() if memo is None else memo
        if not (remove_duplicate and id(self) in memo):
            memo.add(id(self))
            yield prefix, self
            for name, child in self._modules.items():
                if child is not None:
                    yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def _named(
        self, table: str, prefix: str, recurse: bool, once: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, once) if recurse else [(prefix, self)]:
            for name, member in getattr(module, table).items():
                if member is not None and not (once and id(member) in seen):
                    seen.add(id(member))
                    yield _joined(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names. By default a shared one comes once."""
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names. By default a shared one comes once."""
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, with their names."""
        return self._named("_modules", "", False, True)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, frozen ones included."""
        return (member for _, member in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once."""
        return (member for _, member in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        """The modules directly below this one."""
        return (member for _, member in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it, each once."""
        return (member for _, member in self.named_modules())

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> OrderedDict[str, Tensor]:
        """The parameters and persistent buffers, which share their storage with the module."""
        return OrderedDict(
            (prefix + _joined(path, name), x if keep_vars else x.detach())
            for path, module in self.named_modules(remove_duplicate=False)
            for name, x in (*module._parameters.items(), *module._buffers.items())
            if x is not None and name not in module._non_persistent_buffers_set
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Copies in tensors or numpy arrays. If any of them is refused, none is loaded."""
        if not isinstance(state_dict, Mapping):
            raise InvalidTypeError(
                f"Expected a dict of tensors, but got {type(state_dict).__name__}."
            )
        own = self.state_dict()
        keys = _IncompatibleKeys(
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )
        given = {name: as_tensor(state_dict[name]) for name in own if name in state_dict}
        faults = [
            f"size mismatch for {name}: {list(x.shape)} does not fit {list(own[name].shape)}"
            for name, x in given.items()
            if x.shape != own[name].shape
        ]
        for kind, names in zip(("Missing", "Unexpected"), keys, strict=True) if strict else ():
            faults += [f"{kind} key(s) in state_dict: {', '.join(names)}"] if names else []
        if faults:
            raise Error("\n\t".join([f"Cannot load into {type(self).__name__}:", *faults]))
        with no_grad():
            for name, x in given.items():
                own[name].copy_(x)
        return keys

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and below, which dropouts and norms follow."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Calls `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients of all parameters, or fills them with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def to(self, *args: Any, non_blocking: bool = False, **keywords: Any) -> Self:
        """Converts the floating point parameters and buffers, which stay the same objects."""
        if dtype := requested_dtype(*args, **keywords):
            if not dtype.is_floating_point:
                raise InvalidTypeError(
                    f"nn.Module.to only accepts floating point dtypes, not {dtype}"
                )
            for x in (*self.parameters(), *self.buffers()):
                if x.is_floating_point() and x.dtype is not dtype:
                    x.data = x.data.to(dtype)
                    x.grad = None if x.grad is None else x.grad.detach().to(dtype)
        return self

    def cpu(self) -> Self:
        """This module, which is there already."""
        return self

    def half(self) -> Self:
        """`to(float16)`."""
        return self.to("float16")

    def bfloat16(self) -> Self:
        """`to(bfloat16)`."""
        return self.to("bfloat16")

    def float(self) -> Self:
        """`to(float32)`."""
        return self.to("float32")

    def double(self) -> Self:
        """`to(float64)`."""
        return self.to("float64")

    def extra_repr(self) -> str:
        """The settings that `repr` shows. Subclasses override it."""
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        if not self._modules and len(lines) < 2:
            return f"{type(self).__name__}({''.join(lines)})"
        lines += [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"
