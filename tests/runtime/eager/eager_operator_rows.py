"""A row for each eager operator: its name and arguments.

Arrays become inputs, which need a gradient if they are floats. `Fixed` ones become constants.
"""

import math
from typing import Any, NamedTuple

import numpy as np

_random = np.random.default_rng(0)


class Fixed(NamedTuple):
    array: Any


class Row(NamedTuple):
    name: str
    args: tuple
    kwargs: dict


ROWS = []


def row(names, *args, **kwargs):
    ROWS.extend(Row(name, args, kwargs) for name in names.split())


def real(*shape):
    return np.asarray(_random.normal(size=shape))


def between(low, high, *shape):
    return np.asarray(_random.uniform(low, high, shape))


def positive(*shape):
    return between(0.5, 2, *shape)


def ints(*numbers):
    return np.array(numbers)


def mask(*shape):
    return (np.arange(math.prod(shape)) % 3 != 1).reshape(shape)


def with_zeros(*shape):
    return real(*shape) * mask(*shape[::-1]).T


def solvable(*shape):
    return real(*shape) + 4 * np.eye(shape[-1])


ODD = Fixed(np.array([1.0, math.nan, math.inf, -math.inf]))

row("abs neg sign floor ceil trunc frac round exp exp2 expm1 square sigmoid relu", real(2, 3))
row("sin cos tan sinh cosh tanh atan asinh erf erfc clone contiguous __neg__ __abs__", real(2, 2))
row("reciprocal sqrt rsqrt log log2 log10 log1p lgamma digamma", positive(2, 2))
row("asin acos atanh erfinv", between(-0.9, 0.9, 2, 2))
row("acosh", positive(3) + 1)
row("round", real(3), decimals=1)
row("isnan isinf isfinite nan_to_num", ODD)
row("nan_to_num", real(3), nan=1.0)
row("logical_not bitwise_not __invert__ any all", mask(2, 3))
row("any all count_nonzero", mask(2, 3), 1)
row("logical_and logical_or logical_xor", mask(2, 3), ints(0, 2, 0))
row("bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__", ints(5, 6, -7), ints(3, 3, 12))
row("__rand__ __ror__ __rxor__", ints(5, 6), 3)
row("add sub mul div true_divide fmod remainder atan2 maximum minimum", real(2, 3), positive(3))
row("add sub mul div max min dist eq ne lt le gt ge", real(2, 1, 2), positive(3, 1))
row("add sub", real(2, 2), real(2), alpha=3)
row("add sub mul div pow fmod remainder eq ne lt le gt ge", positive(3), 1.5)
row("__add__ __sub__ __mul__ __truediv__ __mod__ __pow__", positive(2, 2), positive(2))
row("__eq__ __ne__ __lt__ __le__ __gt__ __ge__", ints(1, 2, 3), 2)
row("__radd__ __rsub__ __rmul__ __rtruediv__ __rpow__", positive(3), 3.14)
row("floor_divide __floordiv__ div remainder fmod", ints(7, -7, 5), ints(2, 2, -3))
row("__rfloordiv__ __rmod__", ints(2, -3), 7)
row("div", real(4), positive(4), rounding_mode="trunc")
row("pow", positive(2, 2), real(2))
row("pow", real(3), 2)
row("clamp", real(2, 3), -0.5, 0.5)
row("clamp", real(2, 3), None, real(3))
row("clamp_min clamp_max", real(2, 3), 0.1)
row("lerp", real(2, 2), real(2), 0.4)
row("lerp", real(2), real(2), positive(2))
row("addcmul addcdiv", real(2, 2), real(2, 1), positive(1, 2), value=0.5)
row("isclose", ODD, ODD, equal_nan=True)
row("isclose", positive(6), positive(6), 0.3)
row("torch.where", mask(2, 3), real(3), real(2, 1))
row("Tensor.where", real(2, 3), mask(2, 3), 2.0)
row("torch.where", Fixed(mask(2, 3)))

row("sum mean prod amax amin argmax argmin max min median var std norm", real(2, 3))
row("sum mean prod amax amin argmax argmin max min median mode logsumexp", real(2, 3), -1)
row("sum mean prod amax max min median mode logsumexp", real(3, 2), 0, True)
row("sum mean", real(2, 1, 3), axis=(0, 2), keepdims=True)
row("sum", ints(1, 2), dtype="float64")
row("prod", with_zeros(3, 3))
row("prod cumprod", with_zeros(4, 3), 1)
row("var std", real(2, 3), 1, False, True)
row("var std", real(2, 3), dim=0, correction=0)
row("norm", real(2, 3), 3)
row("norm", real(2, 3), 1.5, -1, True)
row("linalg.vector_norm", real(2, 3), math.inf, 0)
row("dist", real(2, 2), real(2), 4)
row("renorm", real(3, 2), 2, 0, 0.8)
row("renorm", real(2, 2, 2), 1, -1, 3)
row("softmax log_softmax cumsum cumprod logcumsumexp cummax cummin sort argsort", real(2, 3), 1)
row("sort argsort", real(3, 2), 0, True)
row("topk kthvalue", real(2, 4), 2)
row("topk", real(4, 2), 3, 0, False)
row("kthvalue", real(3, 2), 2, 0, True)

row("view reshape", real(2, 3), (3, -1))
row("view_as reshape_as", real(2, 3), Fixed(real(6)))
row("flatten ravel t squeeze unbind", real(3, 1))
row("flatten", real(2, 1, 3), 1)
row("unflatten", real(1, 6), -1, (2, 3))
row("expand broadcast_to", real(2, 1), (2, 2, 3))
row("expand", real(2, 1), -1, 2)
row("expand_as", real(3), Fixed(real(2, 3)))
row("broadcast_tensors", real(2, 1), real(3))
row("permute", real(1, 2, 3), (2, 0, 1))
row("transpose movedim", real(1, 2, 3), 0, -1)
row("squeeze unsqueeze unbind", real(2, 1, 2), -2)
row("select", real(2, 3), 1, -1)
row("narrow", real(2, 4), -1, -3, 2)
row("diagonal diag trace tril triu", real(3, 3))
row("diagonal diag tril triu", real(2, 3), 1)
row("diag diag_embed", real(2), -1)
row("unfold", real(2, 5), 1, 3, 2)
row("as_strided", real(6), (2, 2), (1, 2), 1)
row("split chunk", real(5), 2)
row("split", real(2, 3), [1, 2], 1)
row("cat", [real(1, 2), real(2, 2), real(3, 2)])
row("cat", [real(2, 1), real(2, 2)], -1)
row("stack", [real(2), real(2)], 1)
row("repeat tile", real(2, 1), (2, 1, 2))
row("tile", real(2, 2), (2,))
row("repeat_interleave", real(2, 2), 2)
row("repeat_interleave", real(2, 2), Fixed(ints(1, 2)), 1)
row("flip", real(2, 3), (0, 1))
row("roll", real(2, 3), 1, 1)
row("roll", real(2, 3), -2)

row("__getitem__", real(3, 3), (slice(1, None), ints(0, 0, 2)))
row("index_select", real(2, 3), -1, ints(2, 2, 0))
row("index_add", real(3, 2), 0, ints(2, 2), real(2, 2), alpha=2)
row("index_copy", real(2, 3), 1, ints(2, 0), real(2, 2))
row("index_fill", real(3, 2), 0, ints(1), 2)
row("index_put", real(3, 2), (ints(0, 2), ints(1, 1)), real(2))
row("index_put", real(3), (ints(1, 1),), real(2), True)
row("gather", real(3, 2), 0, ints([0, 2], [0, 1]))
row("scatter scatter_add", real(3, 2), 0, ints([0, 2], [1, 1]), real(2, 2))
row("scatter", real(3), 0, ints(2), 1.5)
row("scatter_reduce", real(3), 0, ints(0, 0, 2), real(3), "amax", include_self=False)
row("take", real(2, 3), ints(5, 0, 0))
row("put", real(2, 3), ints(5, 1), real(2))
row("masked_fill", real(2, 3), mask(3), 10)
row("masked_scatter", real(2, 3), mask(3), real(2, 2))
row("masked_select", real(2, 1), Fixed(mask(2, 3)))
row("nonzero", Fixed(mask(2, 3)))

row("mm matmul __matmul__", real(2, 3), real(3, 2))
row("__rmatmul__", real(3, 2), real(2, 3))
row("bmm matmul", real(2, 1, 2), real(2, 2, 2))
row("mv matmul", real(2, 3), real(3))
row("dot matmul outer", real(3), real(3))
row("matmul", real(2), real(2, 1, 2, 2))
row("matmul", real(2, 1, 2, 2), real(2))
row("addmm", real(2, 2), real(2, 3), real(3, 2))
row("addmm", real(1), real(2, 1), real(1, 2), beta=0.2, alpha=0.6)
row("addmv", real(2), real(2, 3), real(3), beta=0.2, alpha=0.6)
row("addr", real(2, 3), real(2), real(3), beta=0.2, alpha=0.6)
row("addbmm", real(1, 2), real(2, 1, 2), real(2, 2, 2), beta=0.2, alpha=0.6)
row("baddbmm", real(2, 1, 2), real(2, 1, 2), real(2, 2, 2), beta=0.2, alpha=0.6)
row("einsum", "ij,kj->ki", real(2, 3), real(2, 3))
row("cross", real(3, 2), real(3, 2), 0)
row("linalg.cross", real(2, 3), real(2, 3))
row("inverse det linalg.inv linalg.det", solvable(3, 3))
row("linalg.solve", solvable(2, 2), real(2, 3))

row("zeros ones", (2, 3))
row("zeros_like ones_like", real(2))
row("new_zeros new_ones", real(2), (1, 2))
row("full", (2,), 3)
row("full_like", real(2), 3)
row("new_full", ints(1), (2,), 3)
row("tensor as_tensor", [[1, 2.5]])
row("new_tensor", real(1), [1, 2])
row("arange", 1, 7, 2)
row("arange", 2.5)
row("linspace", 0, 1, 5)
row("eye", 2, 3)
row("bool byte char short int long double", Fixed(positive(3)))
row("half float", ints(1, 2))
row("to type", ints(1, 2), "float64")
row("type_as", ints(1, 2), Fixed(real(1)))
row("cpu __pos__", real(2))
row("copy_", real(2, 2), real(2))
row("fill_", real(2), 3)
row("zero_", real(2))
row("t_ squeeze_", real(1, 2))
row("transpose_", real(1, 2), 0, 1)
row("unsqueeze_", real(2), 0)
row("resize_", ints(1, 2, 3, 4, 5), 2, 2)
row("resize_as_", ints(1, 2, 3, 4), Fixed(real(2, 2)))

row("F.relu F.relu6 F.leaky_relu F.elu F.selu F.celu F.gelu F.silu F.mish F.glu", real(2, 2) * 3)
row("F.sigmoid F.logsigmoid F.tanh F.hardtanh F.hardswish F.softplus F.normalize", real(2, 2) * 2)
row("F.hardsigmoid", Fixed(real(4) * 3))
row("F.gelu", real(3), approximate="tanh")
row("F.threshold", real(4), 0.1, 5.0)
row("F.prelu", real(2, 2, 1), real(2))
row("F.softmax F.log_softmax", real(2, 3), -1)
row("F.dropout F.dropout1d", real(1, 2, 2), 0.5, False)
row("F.dropout2d", real(1, 2, 1, 2), 1.0)
row("F.dropout3d", real(1, 2, 1, 1, 2), 0.0)
row("F.linear", real(2, 1, 3), real(2, 3), real(2))
row("F.embedding", ints([0, 2], [2, 1]), real(3, 2))
row("F.one_hot", ints(0, 2), 4)
row("F.cosine_similarity", real(2, 3), real(1, 3))
row("F.batch_norm", real(3, 2), None, None, real(2), real(2), True)
row("F.batch_norm", real(2, 2), Fixed(real(2)), Fixed(positive(2)), real(2), real(2))
row("F.instance_norm", real(1, 2, 3), weight=real(2), bias=real(2))
row("F.layer_norm", real(2, 3), (3,), real(3), real(3))
row("F.group_norm", real(1, 4, 2), 2, real(4), real(4))
row("F.rms_norm", real(2, 3), (3,), real(3))
row("F.scaled_dot_product_attention", real(1, 2, 2), real(1, 3, 2), real(1, 3, 1), mask(2, 3))
row("F.conv1d", real(1, 2, 5), real(2, 1, 2), real(2), 2, 1, 1, 2)
row("F.conv1d", real(1, 4), real(1, 1, 3), padding="same")
row("F.conv2d", real(1, 1, 3, 3), real(2, 1, 2, 2), real(2), padding=(1, 0), dilation=(1, 2))
row("F.conv3d F.conv_transpose3d", real(1, 1, 2, 2, 2), real(1, 1, 1, 2, 2))
row("F.conv_transpose1d", real(1, 2, 2), real(2, 1, 3), real(1), 2, 1, 1)
row("F.conv_transpose2d", real(1, 2, 2), real(1, 2, 2, 1), stride=(1, 2))
row("F.max_pool1d F.avg_pool1d", real(1, 1, 5), 2, ceil_mode=True)
row("F.max_pool2d F.avg_pool2d", real(1, 3, 3), 2, 2, 1)
row("F.max_pool2d", real(1, 1, 2, 4), 2, return_indices=True)
row("F.max_pool3d F.avg_pool3d", real(1, 1, 2, 2, 2), (1, 2, 2))
row("F.adaptive_avg_pool1d", real(1, 5), 2)
row("F.adaptive_avg_pool2d F.adaptive_max_pool2d", real(1, 3, 2), (2, None))
row("F.adaptive_avg_pool3d", real(1, 2, 2, 2), 1)
row("F.pad", real(2, 2), (1, 0, 0, 1), value=2.0)
row("F.pad", real(1, 3), (2, 1), "reflect")
row("F.interpolate", real(1, 1, 3), scale_factor=1.5)
row("F.interpolate", real(1, 1, 2, 2), (3, 2), mode="bilinear", align_corners=True)
row("F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss", real(2, 2), real(2, 2))
row("F.mse_loss F.l1_loss", real(3), real(3), reduction="none")
row("F.binary_cross_entropy", between(0.1, 0.9, 3), between(0.1, 0.9, 3), reduction="sum")
row("F.binary_cross_entropy_with_logits", real(3), positive(3) / 2, pos_weight=Fixed(positive(3)))
row("F.nll_loss F.cross_entropy", real(3, 3), ints(2, 0, 1), Fixed(positive(3)), ignore_index=1)
row("F.cross_entropy", real(2, 3), positive(2, 3), label_smoothing=0.1)
row("F.kl_div", real(2, 2), positive(2, 2), reduction="batchmean")
row("F.kl_div", real(2), real(2), reduction="sum", log_target=True)
row("hypot xlogy logaddexp", real(2, 3), positive(3))
row("logit", between(0.1, 0.9, 3))
row("logit", np.array([0.01, 0.5, 0.99]), 0.1)
row("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__", ints(5, -7), ints(1, 2))
row("hstack vstack", [real(2), real(2)])
row("hstack vstack", [real(2, 2), real(2, 2)])
row("meshgrid", real(2), real(3), real(), indexing="xy")
row("meshgrid", [real(2), real(3)], indexing="ij")
row("linalg.norm", real(2, 3))
row("linalg.norm", real(2, 3), 1, -1, True)
