"""Builds a function's graph once with every size symbolic, and runs it at other sizes."""

import warnings
from functools import cache

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from compiler.opinfo import shuffled_samples
from graphs import Verifier
from tilegrad.backends.cpu.backend import image_of, lower_for_cpu
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.sessions import CPU, open_session, session_options
from tilegrad_compiler.capture.pytorch.private import names_of
from tilegrad_compiler.capture.pytorch.types import numpy_type
from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS
from tilegrad_compiler.core.symbols import Symbol, evaluated, settled
from tilegrad_compiler.core.values import Value, interpreting, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.registry import function_for
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import to_model
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.training.program import Program

_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}


class _Calls(TorchDispatchMode):
    """Notes the calls of PyTorch's operators that have a function of ours."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        function = function_for(*names_of(func))
        given = {k: x for k, x in (kwargs or {}).items() if k not in _PLACEMENT and x is not None}
        is_pure = not (func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags)
        results = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, given, results)) if isinstance(x, torch.Tensor)]
        is_pure &= all(x.layout == torch.strided and not x.is_complex() for x in tensors)
        is_pure &= any(x.ndim and x.numel() for x in tensors[:1]) and "empty" not in str(func)
        if function and is_pure and not function.writes and function.accepts(args, given):
            self.found.append((func, function.body, args, given))
        return results


def calls_in(operator, count, seed=0):
    """The calls of our functions that some of PyTorch's samples make, on real numbers."""
    warnings.simplefilter("ignore")
    for sample in shuffled_samples(operator, torch.float32, seed)[:count]:
        with _Calls() as calls:
            try:
                operator.op(sample.input, *sample.args, **sample.kwargs)
            except Exception:  # the table has samples that are meant for other variants
                continue
        yield from calls.found


def _mixing(y):
    return op.Sin(positions(y.size).cast(y.dtype)).reshape(*y.shape)


class Resizable:
    """One graph of `ours(*args, **kwargs)` and its gradients, which `judge` is to agree with.

    Each number in `free` stands for one unknown, in shapes and among the arguments. By default,
    each size of each tensor is its own. With `may_be_empty` they start at 0, as those of data do.
    """

    def __init__(self, judge, ours, args, kwargs, free=None, may_be_empty=False, learns=True):
        self.judge, self.examples, self.learns = judge, {}, learns
        self.builder, self._may_be_empty = GraphBuilder(), may_be_empty
        self.leaves, self.tree = tree_flatten((args, kwargs))
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        unknown = cache(self._unknown) if free else self._unknown
        self.shapes = [
            [unknown(n) if n and (free is None or n in free) else n for n in x.shape]
            for x in self.tensors
        ]
        self.leaves = [
            unknown(x) if type(x) is int and x in (free or ()) else x for x in self.leaves
        ]
        with interpreting(self.builder):
            self.inputs = [
                self.builder.input(f"x{i}", Value(shape, numpy_type(x.dtype)))
                for i, (x, shape) in enumerate(zip(self.tensors, self.shapes, strict=True))
            ]
            for name in self.examples:  # for a size that only the arguments have
                self.builder.input(name, Value((Symbol.named(name),), FLOAT32))
            args, kwargs = self._arguments(self.inputs, self._converted)
            results = ours(*args, **kwargs)
            self.results = [results] if isinstance(results, Value) else list(results)
            self.names = self._outputs()
        self.conditions = self.builder.assumptions.conditions

    def _unknown(self, size):
        symbol = self.builder.assumptions.size(size, f"s{len(self.examples)}")
        symbol.unknowns[0].low = 0 if self._may_be_empty else 1
        self.examples[str(symbol)] = size
        return symbol

    def _converted(self, leaf):
        if isinstance(leaf, complex):
            raise UnsupportedError("complex numbers")
        return numpy_type(leaf) if isinstance(leaf, torch.dtype) else leaf

    def _arguments(self, tensors, convert):
        tensors = iter(tensors)
        leaves = [next(tensors) if isinstance(x, torch.Tensor) else convert(x) for x in self.leaves]
        return tree_unflatten(leaves, self.tree)

    def _outputs(self):
        floats, first = [x for x in self.inputs if x.dtype in FLOATS], self.results[0]
        learns = self.learns and first.dtype in FLOATS
        found = self.builder.backward([(first, _mixing(first))], floats) if learns else {}
        outputs = [*self.results, *map(found.get, floats)]
        return [y and self.builder.output(f"y{i}", y) for i, y in enumerate(outputs)]

    def compile(self, native):
        """For our kernels, or else for stock onnxruntime."""
        count, graph = len(self.conditions), self.builder.graph
        lower_for_cpu(graph, native, Verifier())
        self._run = (_with_our_kernels if native else _on_stock_onnxruntime)(graph)
        assert len(self.conditions) == count, f"a pass assumed {self.conditions[-1]}"

    def other_sizes(self, random):
        """Sizes for which the assumptions hold, found by changing one at a time."""
        sizes, unknowns = dict(self.examples), self.builder.assumptions.unknowns
        unknowns = [x for x in unknowns if not x.is_data]
        for example in random.sample(sorted({*sizes.values()}), len({*sizes.values()})):
            group = [name for name, size in self.examples.items() if size == example]
            for names in (group, [random.choice(group)]):
                choices = [1, max(example - 1, 1), example + 1, example + 2, 2 * example]
                new = sizes | dict.fromkeys(
                    names, random.choice(choices + [0] * self._may_be_empty)
                )
                new |= {x.text: evaluated(settled(Symbol({(x,): 1})), new) for x in unknowns}
                sizes = new if self.allows(new) else sizes
        return sizes

    def allows(self, sizes):
        is_valid = min(sizes.values()) >= (not self._may_be_empty)
        return is_valid and all(condition.holds(sizes) for condition in self.conditions)

    def check(self, sizes, tolerance=1e-4):
        """False if PyTorch refuses the sizes, or gives what is not finite."""
        tensors = [
            _resized(x, [evaluated(n, sizes) for n in shape])
            for x, shape in zip(self.tensors, self.shapes, strict=True)
        ]
        try:
            expected = self._eagerly(tensors, sizes)
        except (RuntimeError, IndexError, ValueError):
            return False
        if not all(y is None or y.isfinite().all() for y in expected):
            return False
        feed = {f"x{i}": x.numpy() for i, x in enumerate(tensors)}
        results = self._run(feed | {name: np.zeros(sizes[name], FLOAT32) for name in self.examples})
        for name, want in zip(self.names, expected, strict=True):
            if name and want is not None:
                want = want.numpy(force=True)
                allowed = tolerance * max(abs(want.astype(float)).max(initial=0), 1)
                assert results[name].shape == want.shape, f"{name} at {sizes}"
                np.testing.assert_allclose(results[name], want, 0, allowed, err_msg=f"at {sizes}")
        return True

    def _eagerly(self, tensors, sizes):
        tensors = [x.clone().requires_grad_(self.learns and x.is_floating_point()) for x in tensors]
        args, kwargs = self._arguments(
            tensors, lambda x: evaluated(x, sizes) if isinstance(x, Symbol) else x
        )
        results = tree_leaves(self.judge(*args, **kwargs))
        if (first := results[0]).requires_grad:
            first.backward(torch.arange(first.numel()).to(first.dtype).sin().view(first.shape))
        return [
            *results,
            *(
                x.grad if x.grad is None else x.grad.to_dense() + 0
                for x in tensors
                if x.is_floating_point()
            ),
        ]


def _on_stock_onnxruntime(graph):
    session = open_session(to_model(graph).SerializeToString(), session_options(), [CPU])
    names = [y.name for y in graph.outputs]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def _with_our_kernels(graph):
    program = Program(graph, [x.name for x in graph.inputs])
    executable = CpuExecutable(image_of(program), 1, None)
    executable.bind({})
    return lambda feed: executable.run(list(feed.values()), np.asarray)


def _resized(x, shape):
    """Repeats or cuts. Floats are nudged apart, so that they make no ties."""
    y = x.detach()
    for axis, size in enumerate(shape):
        y = y.index_select(axis, torch.arange(size) % max(x.shape[axis], 1))
    if y.is_floating_point() and y.shape != x.shape:
        y = y * (1 - torch.rand(y.shape, generator=torch.Generator().manual_seed(0)) / 16)
    return y.clone(memory_format=torch.contiguous_format)
