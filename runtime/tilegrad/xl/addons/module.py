"""Modules, which build graphs and know how to make their variables."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from tilegrad.xl import dtypes, signatures
from tilegrad.xl.addons.custom_gradients import Aux, VarGrad, has_build_grad
from tilegrad.xl.addons.graph import METHODS, GraphWithNamedArgs
from tilegrad.xl.addons.graph_cache import GraphCache
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.addons.variable_factory import NamedVariableFactories, Samples, VariableFactory
from tilegrad.xl.errors import check
from tilegrad.xl.graph import Graph, gcg, gir, name_scope
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor
from tilegrad.xl.transforms.connections import GradGraphInfo
from tilegrad_compiler.errors import Error, MissingMethodError

Choice = Callable[[Graph], Iterable[Tensor]]
_INLINING = ("error", "warning", "none")


@dataclass
class _Build:
    """What one `create_graph` collects, from its module and all that are inlined into it."""

    running: list[tuple[Module, str]]
    """The modules whose `build` has not returned, each with the prefix of its variables."""
    graph: Graph | None = None
    factories: NamedVariableFactories = field(default_factory=NamedVariableFactories)
    args: NamedTensors = field(default_factory=NamedTensors)
    pairs: dict[Graph, GradGraphInfo] = field(default_factory=dict)

    def prefix(self, module: Module) -> str:
        """A module is named by the attributes that lead to it, or else by its class."""
        for owner, prefix in reversed(self.running):
            for path, member in _members(owner):
                if member is module:
                    return prefix + path
        return f"{self.running[-1][1]}{type(module).__name__}."


_building: ContextVar[_Build | None] = ContextVar("build", default=None)


def _current_build() -> _Build | None:
    build = _building.get()
    return build if build and build.graph is gcg() else None


def _members(root: Module) -> Iterator[tuple[str, Module]]:
    """A module and those it holds, also in lists and dicts, nearest first."""
    found: list[tuple[str, Any]] = [("", root)]
    seen = {id(root)}
    for path, holder in found:
        if isinstance(holder, Module):
            yield path, holder
            holder = vars(holder)
        for key, child in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(child, Module | list | tuple | dict) and id(child) not in seen:
                seen.add(id(child))
                found.append((f"{path}{key}.", child))


class Module:
    """A subclass writes `build`, and may write `build_grad`."""

    def _missing_build(self, *args: Any, **kwargs: Any) -> Any:
        """Records the module's operations, and returns its outputs."""
        raise MissingMethodError(f"{type(self).__name__} must define `build`.")

    build: Callable[..., Any] = _missing_build

    def __init__(
        self, cache: bool | GraphCache = False, grad_inlining_error: str = "error"
    ) -> None:
        check(
            not (cache and has_build_grad(self)),
            "You cannot use graph caching if you have implemented `build_grad`.",
        )
        check(
            grad_inlining_error in _INLINING,
            f"grad_inlining_error should be one of {_INLINING}, not {grad_inlining_error!r}.",
        )
        self.aux, self.var_grad = Aux(), VarGrad()
        self._inlining = grad_inlining_error
        self._cache = cache if isinstance(cache, GraphCache) else GraphCache() if cache else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Inlines this module into the current graph."""
        if has_build_grad(self) and self._inlining != "none":
            message = (
                f"`build_grad` has been implemented by {type(self).__name__}, and inlining ignores "
                'it. Use `call_module`, or pass grad_inlining_error="none".'
            )
            if self._inlining == "error":
                raise Error(message)
            warnings.warn(message, stacklevel=2)
        if (build := _current_build()) is None:
            return self.build(*args, **kwargs)
        prefix, outer = build.prefix(self), build.running[-1][1]
        build.running.append((self, prefix))
        own, self.aux = self.aux, Aux()
        try:
            with name_scope(prefix.removeprefix(outer).rstrip(".").replace(".", "/")):
                return self.build(*args, **kwargs)
        finally:
            self.aux = own
            build.running.pop()

    def create_graph(
        self, /, *args: Any, **kwargs: Any
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """The graph's inputs are the tensor arguments, then the variables in creation order."""

        def run() -> tuple[Graph, _Build, Aux]:
            return self._run_build(args, kwargs)

        cache = self._cache
        graph, build, aux = cache._get(self.build, args, kwargs, run) if cache else run()
        factories = NamedVariableFactories.from_dict(build.factories.to_dict())
        inputs = NamedTensors.from_dict(build.args.to_dict())
        return factories, GraphWithNamedArgs(graph, inputs, None, self, aux._items, build.pairs)

    def add_variable_input(
        self,
        name: str,
        data_iter: Samples,
        dtype: dtypes.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> Tensor:
        """Appends an input to the graph, and records how to make a variable for it."""
        return self._add_input(
            name, VariableFactory(data_iter, dtype, name, by_ref, replica_grouping)
        )

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: Samples,
        dtype: dtypes.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int | None = None,
    ) -> Tensor:
        """`add_variable_input` for one shard. The samples have the whole shape."""
        shards = shard_over or (replica_grouping or gir().replica_grouping()).group_size
        factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards)
        return self._add_input(name, factory)

    def add_variable_inputs(
        self, name: str | int, factories: NamedVariableFactories
    ) -> NamedTensors:
        """Adopts another graph's variables under `name`. Bind that graph to the result."""
        flat = factories.to_dict()
        return NamedTensors.pack(flat, [self._add_input(f"{name}.{k}", f) for k, f in flat.items()])

    def call_module(
        self,
        module: Module,
        name: str | None = None,
        autodiff: str = "auto",
        grads_provided: Choice | None = None,
        grads_required: Choice | None = None,
    ) -> Callable[..., tuple[Tensor, ...]]:
        """A function that builds `module` as a graph of its own, and calls it."""
        methods = (*METHODS, "none")
        check(autodiff in methods, f"autodiff should be one of {methods}, not {autodiff!r}.")

        def call(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            factories, child = module.create_graph(*args, **kwargs)
            count, pairs = len(child.graph._results()), dict(child.called_graphs_grad_info)
            if autodiff != "none" and (autodiff != "auto" or has_build_grad(module)):
                provided = grads_provided(child.graph) if grads_provided else None
                required = grads_required(child.graph) if grads_required else None
                gradient = child.autodiff(provided, required, method=autodiff)
                pairs[child.graph] = gradient.grad_graph_info
            if build := _current_build():
                build.pairs.update(pairs)
            label = type(module).__name__ if name is None else name
            bound = child.bind(self.add_variable_inputs(label, factories))
            return bound.call(signatures.tensors_among(module.build, args, kwargs))[:count]

        return call

    def _run_build(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Graph, _Build, Aux]:
        build = _Build([(self, "")])

        @wraps(self.build)
        def body(*args: Any, **kwargs: Any) -> Any:
            build.graph = gcg()
            return self.build(*args, **kwargs)

        body.__name__ = type(self).__name__
        outer, aux = self.aux, Aux()
        self.aux, token = aux, _building.set(build)
        try:
            graph = gir().create_graph(body, *args, **kwargs)
        finally:
            self.aux = outer
            _building.reset(token)
        graph._has_own_gradient = has_build_grad(self)
        return graph, build, aux

    def _add_input(self, name: str, factory: VariableFactory) -> Tensor:
        if (build := _current_build()) is None:
            raise Error(
                f"The variable '{name}' has no module's graph to be an input of. "
                "Add variables in `build`, and run that through the module's `create_graph`."
            )
        path = build.prefix(self) + name
        check(path not in build.factories, f"A variable named '{path}' already exists.")
        build.factories.insert(path, factory)
        build.args.insert(path, tensor := factory.create_input(name))
        return tensor
