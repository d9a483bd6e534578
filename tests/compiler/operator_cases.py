"""One or more rows for each operator, with the PyTorch function that judges it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

from tilegrad_compiler.core.dtypes import FLOAT64


@dataclass
class Case:
    name: str
    inputs: list
    """A shape stands for random floats between `low` and `high`; an array is used as it is."""
    judge: object
    attributes: dict = field(default_factory=dict)
    low: float = -2
    high: float = 2
    smooth: bool = True
    """False where the gradient is meant to differ from the slope of the value."""

    def arrays(self, dtype):
        random = np.random.default_rng(0)
        return [
            random.uniform(self.low, self.high, x).astype(dtype) if isinstance(x, tuple) else x
            for x in self.inputs
        ]

    def __str__(self):
        return self.name


def window(kernel, stride, padding, dilation, **more):
    geometry = {"strides": stride, "pads": padding * 2, "dilations": dilation}
    return {"kernel_shape": kernel, **geometry, **more}


def gradient_of(function, g, x):
    x = x if x.requires_grad else x.requires_grad_()
    return torch.autograd.grad(function(x), x, g, create_graph=True)[0]


def scatter(reduction, judge):
    attributes = {"axis": 1, "reduction": reduction}
    return Case("ScatterElements", [(2, 4), REPEATED, (2, 3)], judge, attributes)


def scatter_reduce(how):
    return lambda x, i, u: x.scatter_reduce(1, i, u, how)


def batch_norm(x, scale, bias):
    y = F.batch_norm(x, None, None, scale.flatten(), bias.flatten(), True)
    variance, mean = torch.var_mean(x.detach(), (0, 2), correction=0, keepdim=True)
    return y, mean, variance


def causal_attention(q, k, v, bias):
    future = torch.full((3, 5), -math.inf).triu(1)
    return F.scaled_dot_product_attention(q, k, v, bias + future, scale=0.3)


A, B = (2, 3), (3,)
TRUTH, MORE_TRUTH = np.array([[True, False, True], [False, False, True]]), np.array([1, 0, 0], bool)
WHOLE, MORE_WHOLE = np.array([[7, -7, 12], [0, 5, -9]]), np.array([2, 3, -5])
SPECIAL = np.array([0, np.nan, np.inf, -np.inf], np.float32)
REPEATED, DISTINCT = np.array([[0, 3, 0], [2, 2, 1]]), np.array([[0, 3, 1], [2, 0, 1]])
LABELS = np.array([2, 0, 3])
GROUPED = window((3, 2), (2, 1), (1, 0), (1, 2), group=2)
POOL = {"kernel_shape": (2, 3), "strides": (2, 1)}
REDUCE = {"axes": (0, 2), "keepdims": False}
NORM = {"axes": (0, 2), "epsilon": 1e-5}


def recurrence(driven, weight, bias, projection, hidden, cell):
    """PyTorch's layer, with an identity for the weights of its input."""
    weights = [torch.eye(8, dtype=bias.dtype), weight, bias * 0, bias, projection]
    y, *state = torch.lstm(
        driven, (hidden[None], cell[None]), weights, True, 1, 0, True, False, False
    )
    return y, *(x[0] for x in state)


CASES = [
    Case("Erfc", [A], torch.erfc),
    Case("Erfcx", [A], torch.special.erfcx, low=-1, high=9),
    Case("Erfinv", [A], torch.erfinv, low=-0.95, high=0.95),
    Case("LogGamma", [A], torch.lgamma, low=-3, high=6),
    Case("Polygamma", [A], lambda x: torch.polygamma(2, x), {"order": 2}, low=-3, high=6),
    Case("Atan2", [A, B], torch.atan2),
    Case("Solve", [(2, 3, 3), (3, 2)], lambda a, b: torch.linalg.solve(a, b[None])),
    Case("LogDeterminant", [(2, 3, 3)], lambda a: tuple(torch.linalg.slogdet(a))[::-1]),
    Case("Cholesky", [np.array([[4.0, 1, 2], [1, 5, 0], [2, 0, 6]])], torch.linalg.cholesky),
    Case(
        "Recurrence",
        [(4, 3, 8), (8, 1), (8,), (1, 2), (3, 1), (3, 2)],
        recurrence,
        {"cell": "lstm", "reverse": False},
    ),
    *(
        Case(name, [A], getattr(torch, name.lower()))
        for name in ["Neg", "Abs", "Exp", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh"]
    ),
    *(
        Case(name, [A], getattr(torch, name.lower()))
        for name in ["Erf", "Sigmoid", "Relu", "Sign", "Floor", "Ceil", "Round"]
    ),
    *(
        Case(name, [A], getattr(torch, name.lower()), low=0.1, high=0.9)
        for name in ["Log", "Sqrt", "Tan", "Asin", "Acos", "Atanh"]
    ),
    Case("Acosh", [A], torch.acosh, low=1.2),
    Case("Identity", [A], torch.clone),
    Case("Cast", [A], torch.Tensor.double, {"to": FLOAT64}),
    Case("Add", [A, B], torch.add),
    Case("Sub", [(2, 1), B], torch.sub),
    Case("Mul", [A, ()], torch.mul),
    Case("Div", [A, B], torch.div),
    Case("Div", [WHOLE, MORE_WHOLE], lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    Case("Mod", [A, B], torch.fmod),
    Case("Pow", [A, B], torch.pow, low=0.2),
    Case("Max", [A, B], torch.maximum),
    Case("Min", [A, B], torch.minimum),
    Case("Where", [TRUTH, A, B], torch.where),
    Case("Where", [TRUTH, TRUTH, MORE_TRUTH], torch.where),
    Case("Equal", [WHOLE, np.array(5)], torch.eq),
    Case("Less", [A, B], torch.lt),
    Case("LessOrEqual", [WHOLE, np.array(5)], torch.le),
    Case("IsNaN", [SPECIAL], torch.isnan),
    Case("IsInf", [SPECIAL], torch.isinf),
    Case("Not", [TRUTH], torch.logical_not),
    Case("And", [TRUTH, MORE_TRUTH], torch.logical_and),
    Case("Or", [TRUTH, MORE_TRUTH], torch.logical_or),
    Case("Xor", [TRUTH, MORE_TRUTH], torch.logical_xor),
    Case("BitwiseNot", [WHOLE], torch.bitwise_not),
    Case("BitwiseAnd", [WHOLE, MORE_WHOLE], torch.bitwise_and),
    Case("BitwiseOr", [WHOLE, MORE_WHOLE], torch.bitwise_or),
    Case("BitwiseXor", [WHOLE, MORE_WHOLE], torch.bitwise_xor),
    Case("ReluGrad", [A, A], lambda g, y: g * (y > 0)),
    Case("Gelu", [A], F.gelu, {"approximate": "none"}),
    Case("Gelu", [A], lambda x: F.gelu(x, approximate="tanh"), {"approximate": "tanh"}),
    Case("GeluGrad", [A, A], lambda g, x: gradient_of(F.gelu, g, x), {"approximate": "none"}),
    Case("Reshape", [A], lambda x: x.reshape(3, 1, 2), {"shape": (3, 1, 2)}),
    Case("Expand", [(3, 1)], lambda x: x.expand(2, 3, 4), {"shape": (2, 3, 4)}),
    Case("Transpose", [(2, 3, 4)], lambda x: x.permute(1, 2, 0), {"perm": (1, 2, 0)}),
    Case(
        "Slice",
        [(4, 7)],
        lambda x: x[1:3, 1:6:2],
        {"starts": (1, 1), "ends": (3, 6), "axes": (0, 1), "steps": (1, 2)},
    ),
    Case("Pad", [A, ()], lambda x, v: F.pad(x - v, (0, 2, 1, 0)) + v, {"pads": (1, 0, 0, 2)}),
    Case("Concat", [A, (2, 1)], lambda *parts: torch.cat(parts, 1), {"axis": 1}),
    Case("Shape", [(2, 3, 4)], lambda x: torch.tensor([3, 4]), {"start": 1, "end": 3}),
    Case("Gather", [(2, 4, 2), REPEATED - 1], lambda x, i: x[:, i], {"axis": 1}),
    Case(
        "GatherGrad",
        [(2, 3, 2), REPEATED],
        lambda g, i: g.new_zeros(5, 2).index_put((i,), g, accumulate=True),
        {"axis": 0, "size": 5},
    ),
    Case("GatherElements", [(3, 4), REPEATED], lambda x, i: x.gather(1, i), {"axis": 1}),
    Case(
        "ScatterElements",
        [(2, 4), DISTINCT, A],
        lambda x, i, u: x.scatter(1, i, u),
        {"axis": 1, "reduction": "none"},
    ),
    scatter("add", scatter_reduce("sum")),
    scatter("mul", scatter_reduce("prod")),
    scatter("max", scatter_reduce("amax")),
    scatter("min", scatter_reduce("amin")),
    Case("ReduceSum", [(2, 3, 4)], lambda x: x.sum((0, 2)), REDUCE),
    Case("ReduceMax", [(2, 3, 4)], lambda x: x.amax((0, 2)), REDUCE),
    Case("ReduceMin", [(2, 3, 4)], lambda x: x.amin((0, 2)), REDUCE),
    Case("ReduceProd", [(2, 3, 2)], lambda x: x.prod(2).prod(0), REDUCE),
    Case("ArgMax", [A], lambda x: x.argmax(1, keepdim=True), {"axis": 1}),
    Case("ArgMin", [A], lambda x: x.argmin(0, keepdim=True), {"axis": 0}),
    Case("CumSum", [A], lambda x: x.cumsum(1), {"axis": 1, "reverse": False}),
    Case("TopK", [(2, 5)], lambda x: x.topk(3), {"k": (3,), "axis": 1, "largest": True}),
    Case("MatMul", [(2, 1, 2, 3), (3, 3, 4)], torch.matmul),
    Case("Gemm", [A, (4, 3), (4,)], F.linear, {"transA": False, "transB": True}),
    Case("Gemm", [A, (2, 4)], lambda a, b: a.T @ b, {"transA": True, "transB": False}),
    Case(
        "Conv",
        [(2, 4, 6, 5), (6, 2, 3, 2), (6,)],
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2), 2),
        GROUPED,
    ),
    *(
        Case(
            name,
            [(2, 4, 3, 2), (4, 3, 3, 2), (6,)],
            lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 1), (1, 0), (1, 0), 2, (1, 2)),
            {**GROUPED, "output_padding": (1, 0)},
        )
        for name in ["ConvTranspose", "SizedConvTranspose"]
    ),
    Case(
        "ConvGradWeight",
        [(2, 4, 6, 5), (2, 6, 3, 3)],
        lambda x, g: torch.nn.grad.conv2d_weight(x, (6, 2, 3, 2), g, (2, 1), (1, 0), (1, 2), 2),
        GROUPED,
    ),
    Case("AveragePool", [(2, 2, 5, 4)], lambda x: F.avg_pool2d(x, (2, 3), (2, 1)), POOL),
    Case(
        "MaxPooling",
        [(2, 2, 5, 6)],
        lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (1, 2), return_indices=True),
        window((3, 2), (2, 1), (1, 0), (1, 2)),
    ),
    Case(
        "MaxPoolingGrad",
        [(1, 2, 3), REPEATED[None]],
        lambda g, i: g.new_zeros(1, 2, 4).scatter_add(2, i, g),
        {"sizes": (4,)},
    ),
    Case("Normalization", [(3, 2, 4), (2, 1), (2, 1)], batch_norm, NORM),
    Case(
        "NormalizationGrad",
        [(3, 2, 4), (3, 2, 4), (2, 1)],
        lambda g, x, s: gradient_of(lambda x: F.batch_norm(x, None, None, training=True) * s, g, x),
        NORM,
    ),
    Case("Softmax", [A], lambda x: x.softmax(0), {"axis": 0}),
    Case("LogSoftmax", [A], lambda x: x.log_softmax(1), {"axis": 1}),
    Case(
        "CrossEntropy",
        [(3, 4), LABELS],
        lambda x, y: F.cross_entropy(x, y, reduction="none", ignore_index=3),
        {"ignored": 3},
    ),
    Case(
        "CrossEntropyGrad",
        [(3,), (3, 4), LABELS],
        lambda g, x, y: gradient_of(lambda x: F.cross_entropy(x, y, reduction="none"), g, x),
        {"ignored": -100},
    ),
    Case(
        "ScaledAttention",
        [(2, 3, 4), (2, 5, 4), (2, 5, 2), (3, 5)],
        causal_attention,
        {"scale": 0.3, "causal": True, "rate": 0.0, "stream": 0},
    ),
    Case("StopGradient", [A], torch.detach, smooth=False),
    Case(
        "StraightThrough", [A, A], lambda x, path: x.detach() + (path - path.detach()), smooth=False
    ),
    Case(
        "CustomGradient",
        [A, A],
        lambda y, x: y.detach() + 3 * (x - x.detach()),
        {"results": 1, "backward": lambda g: [g[0] * 3]},
        smooth=False,
    ),
]

# These have no PyTorch function for a judge, and have test files of their own.
TESTED_APART = {
    **dict.fromkeys(
        ("NormBackward", "RecurrenceGrad", "ScaledAttentionGrad"),
        "the rows of their forward operators",
    ),
    "After": "runtime/test_recomputation.py",
    "Assert": "runtime/interchange/test_fault_flags.py",
    "Branch": "runtime/test_ops.py",
    "Checkpoint": "runtime/test_recomputation.py",
    **dict.fromkeys(
        ("AdadeltaUpdate", "AdagradUpdate", "AdamaxUpdate", "NAdamUpdate", "RAdamUpdate"),
        "runtime/test_optimizers.py",
    ),
    "LambUpdate": "runtime/test_poptorch_optimizers.py",
    "TensorFlowRmsPropUpdate": "runtime/test_poptorch_optimizers.py",
    "HostCall": "compiler/test_custom_operators.py",
    "Scan": "compiler/test_loops.py",
    "SeededUniform": "runtime/test_random.py",
    "SeededDropout": "runtime/test_random.py",
    "SgdUpdate": "runtime/test_optimizers.py",
    "AdamUpdate": "runtime/test_optimizers.py",
    "RmsPropUpdate": "runtime/test_optimizers.py",
}
