"""Modules that hold other modules, or parameters, by position or by name."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager.nn._module import Module
from tilegrad.eager.nn._parameter import Parameter


class _OfModules(Module):
    @property
    def _members(self) -> dict[str, Any]:
        return self._modules

    def _put(self, name: str, member: Any) -> None:
        self.add_module(name, member)

    def __len__(self) -> int:
        return len(self._members)


class _OfParameters(_OfModules):
    @property
    def _members(self) -> dict[str, Any]:
        return self._parameters

    def _put(self, name: str, member: Any) -> None:
        is_plain = isinstance(member, Tensor) and not isinstance(member, Parameter)
        self.register_parameter(name, Parameter(member) if is_plain else member)


class _List(_OfModules):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._members.values())

    def __getitem__(self, index: int | slice) -> Any:
        found = list(self)[index]
        return type(self)().extend(found) if isinstance(index, slice) else found

    def __setitem__(self, index: int, member: Any) -> None:
        self._put(list(self._members)[index], member)

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._members.clear()
        self.extend(members)

    def insert(self, index: int, module: Any) -> Self:
        """Adds a member before `index`, and numbers all of them anew."""
        members = list(self)
        members.insert(index, module)
        self._members.clear()
        return self.extend(members)

    def pop(self, key: int) -> Any:
        """Removes a member and returns it, and numbers the rest anew."""
        member = self[key]
        del self[key]
        return member

    def append(self, module: Any) -> Self:
        """Adds a member at the end."""
        self._put(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        """Adds members at the end."""
        for member in list(modules):
            self.append(member)
        return self

    __iadd__ = extend


class _Dict(_OfModules):
    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __getitem__(self, key: str) -> Any:
        return self._members[key]

    def __setitem__(self, key: str, member: Any) -> None:
        self._put(key, member)

    def __delitem__(self, key: str) -> None:
        del self._members[key]

    def pop(self, key: str) -> Any:
        """Removes a member and returns it."""
        return self._members.pop(key)

    def keys(self) -> Iterable[str]:
        """The names, in the order in which they were added."""
        return self._members.keys()

    def values(self) -> Iterable[Any]:
        """The members, in the order in which they were added."""
        return self._members.values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """Each name with its member."""
        return self._members.items()

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Adds or replaces members by name."""
        for key, member in dict(modules).items():
            self[key] = member


class Sequential(_List):
    """Calls its modules in turn. They are given one by one, or by name in an OrderedDict."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if named else enumerate(args):
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List):
    """A list whose modules are registered."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class ParameterList(_List, _OfParameters):
    """A list whose parameters are registered. A plain tensor becomes one."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(values or ())


class ModuleDict(_Dict):
    """A dict whose modules are registered."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(modules or {})


class ParameterDict(_Dict, _OfParameters):
    """A dict whose parameters are registered. A plain tensor becomes one."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(parameters or {})
