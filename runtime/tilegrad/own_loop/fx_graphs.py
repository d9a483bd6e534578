"""Runs a graph of Dynamo's on stand-ins. Dynamo has guarded its Python already."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from tilegrad_compiler.capture.pytorch.raw_data import with_data
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.core.values import Origin

_LINE = re.compile(r'File "(.*)", line (\d+), in .*\n\s*(.*)')


def _checkpointed(body: Any, *args: Any, **_: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False)


def _branch(predicate: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    return (then if predicate else otherwise)(*operands)


_HIGHER_ORDER = {
    "tag_activation_checkpoint": _checkpointed,
    "wrap_activation_checkpoint": _checkpointed,
    "cond": _branch,
    "invoke_subgraph": lambda body, _, *args: body(*args),
}


class Graph:
    """Its inputs are Dynamo's, but for the sizes that a tensor among them shows."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        nodes = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("example_value", node.meta.get("val")) for node in nodes]
        shown: dict[str, tuple[int, int]] = {}
        for i, x in enumerate(examples):
            for axis, size in enumerate(x.shape if isinstance(x, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    shown.setdefault(str(size), (i, axis))
        self._sizes = {
            i: shown[str(x)]
            for i, x in enumerate(examples)
            if isinstance(x, torch.SymInt) and str(x) in shown
        }
        self.positions = [i for i in range(len(nodes)) if i not in self._sizes]
        self.names = [nodes[i].name for i in self.positions]
        tensors = (x for x in examples if isinstance(x, torch.Tensor))
        unknowns = {text: f"s{i}" for i, text in enumerate(shown)}
        free = (
            {axis: unknowns[str(n)] for axis, n in enumerate(x.shape) if str(n) in unknowns}
            for x in tensors
        )
        self.free_sizes = {i: axes for i, axes in enumerate(free) if axes}
        """By the position among the tensors."""

    def run(
        self, recorder: StandIns, inputs: Sequence[Any]
    ) -> tuple[Sequence[Any], dict[int, torch.Tensor]]:
        """The results, and by an input's position what is assigned to its `.data`."""
        given = dict(zip(self.positions, inputs, strict=True))
        given |= {i: given[tensor].shape[axis] for i, (tensor, axis) in self._sizes.items()}
        runner = _Runner(self.module, recorder)
        results, positions = runner.run(*map(given.get, sorted(given))), [*map(id, inputs)]
        return results, {positions.index(key): y.detach() for key, y in runner.assigned.items()}


class _Runner(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: StandIns) -> None:
        super().__init__(module)
        self._recorder, self.extra_traceback = recorder, False
        self.assigned: dict[int, torch.Tensor] = {}
        """By the id of an input whose `.data` is assigned, the tensor that has taken its place."""

    def run_node(self, node: fx.Node) -> Any:
        origin = self._recorder.pinned_origin
        if lines := _LINE.findall(node.meta.get("stack_trace") or ""):
            own = [x for x in lines if not x[0].startswith(torch.__path__[0])] or lines
            modules = [*node.meta.get("nn_module_stack", {}).values()]
            path = re.sub(r"^L\['\w+'\]\.?|_modules|[]['] ?", "", modules[-1][0] if modules else "")
            origin = Origin(path, "{}:{}: {}".format(*own[-1]))
        self._recorder.pinned_origin = origin
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # Dynamo spells `x.data = new` as these two.
        if target is torch.Tensor.set_ and len(args) == 2 and not kwargs:
            return self._assign(*args)
        if target.__name__ == "_lower_version_count_by_1":
            return args[0]
        if getattr(target, "namespace", "") == "higher_order" and target.name() in _HIGHER_ORDER:
            target = _HIGHER_ORDER[target.name()]
            args = [
                (lambda *inputs, x=x: _Runner(x, self._recorder).run(*inputs))
                if isinstance(x, fx.GraphModule)
                else x
                for x in args
            ]
        return target(*args, **kwargs)

    def _assign(self, x: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        result = with_data(self._recorder, x, new)
        self.env = {node: result if y is x else y for node, y in self.env.items()}
        self.assigned[next((k for k, y in self.assigned.items() if y is x), id(x))] = result
        return result
