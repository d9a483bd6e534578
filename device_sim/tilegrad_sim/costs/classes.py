"""Each operator's cost class. An operator that is not listed is costed through its expansion."""

from __future__ import annotations

from enum import Enum, auto

from tilegrad_compiler.core.values import Operator


class CostClass(Enum):
    """How an operator's cycles and scratch are worked out."""

    VIEW = auto()
    """Another name for elements that stay where they are."""
    ELEMENTWISE = auto()
    FUSED = auto()
    """One library call: it takes the time of its expansion, but stores none of the steps."""
    UPDATE = auto()
    PRODUCT = auto()
    REDUCTION = auto()
    COPY = auto()
    LOOKUP = auto()
    PICK = auto()
    POOL = auto()
    SWEEP = auto()
    """Rounds of comparing or adding elements that lie ever further apart."""
    LOOP = auto()
    HOST = auto()
    TRANSFER = auto()


_RATES_BY_GROUP: dict[str, tuple[float, float]] = {
    # From the vendor's estimators
    "Add Sub Mul": (0.75, 1.5),
    "Neg Abs": (0.5, 1),
    "Max Min": (1, 1.5),
    "Div": (5.25, 5),
    "Equal Less LessOrEqual": (2.25, 3.5),
    "Pow": (325, 312),
    "Exp": (1, 3),
    "Log Tanh": (1, 6),
    "Sigmoid": (1.5, 6),
    "Sqrt": (5.75, 5),
    "Erf": (13, 41),
    "Relu": (0.25, 0.5),
    "ReluGrad": (0.75, 1.5),
    "Gelu GeluGrad": (16, 22),
    # Unpublished, and so assumed to be like the nearest of those
    "Cast": (0.25, 0.5),
    "Where SeededDropout SeededUniform": (1, 1.5),
    "Not And Or Xor BitwiseNot BitwiseAnd BitwiseOr BitwiseXor": (0.75, 1.5),
    "Sign Floor Ceil Round IsNaN IsInf": (2.25, 3.5),
    "Mod": (5.25, 5),
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh": (13, 41),
}
RATES = {name: rate for names, rate in _RATES_BY_GROUP.items() for name in names.split()}
"""Cycles per element on one tile, for 16-bit and for 32-bit elements."""
APPROXIMATE_GELU = (1.25, 5)

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "ConvGradWeight")

_NAMES = {
    CostClass.VIEW: "Identity Reshape Expand Transpose Slice Shape Checkpoint",
    CostClass.ELEMENTWISE: " ".join(RATES),
    CostClass.FUSED: (
        "Normalization NormalizationGrad Softmax LogSoftmax CrossEntropy CrossEntropyGrad"
    ),
    CostClass.PRODUCT: " ".join(PRODUCTS),
    CostClass.REDUCTION: "ReduceSum ReduceMax ReduceMin ReduceProd ArgMax ArgMin",
    CostClass.COPY: "Concat Pad",
    CostClass.LOOKUP: "Gather GatherGrad",
    CostClass.PICK: "GatherElements ScatterElements",
    CostClass.POOL: "AveragePool MaxPooling MaxPoolingGrad",
    CostClass.SWEEP: "CumSum TopK",
    CostClass.LOOP: "Scan",
    CostClass.HOST: "HostCall",
    CostClass.TRANSFER: "Transfer",
}
_CLASSES = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def cost_class(operator: Operator) -> CostClass | None:
    """None for an operator that is costed through its expansion."""
    if kind := _CLASSES.get(operator.name):
        return kind
    return CostClass.UPDATE if operator.name.endswith("Update") and operator.expansion else None
