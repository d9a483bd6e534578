"""Every private interface of PyTorch that tilegrad uses, so that an upgrade touches one file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "OpOverload", "TorchDispatchMode", "tree_map_only"]

without_function_modes = torch._C.DisableTorchFunction
copy_each = torch._foreach_copy_
has_function_modes = torch._C._is_torch_function_mode_enabled
leaves_of = tree_leaves
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
with_function_modes = torch._C._EnableTorchFunction
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
with_python_operators = enable_python_dispatcher
without_dispatch_modes = _disable_current_modes
no_torch_function = torch._C._disabled_torch_function_impl
cross_entropy_loss = torch._C._nn.cross_entropy_loss
multilabel_margin_loss = torch._C._nn.multilabel_margin_loss
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
sample_dirichlet = torch._sample_dirichlet
DirichletSample = torch.distributions.dirichlet._Dirichlet
grouped_mm = torch._grouped_mm
pad = torch._C._nn.pad
unscale, update_scale = torch._amp_foreach_non_finite_check_and_unscale_, torch._amp_update_scale_
UPSAMPLERS = [x for name, x in vars(torch._C._nn).items() if "upsample_" in name]
layer_norm_backward = decomposition_table[torch.ops.aten.native_layer_norm_backward.default]
batch_norm_backward = decomposition_table[torch.ops.aten.native_batch_norm_backward.default]
optimizing_scripts = torch.jit._fuser.optimized_execution
native_attention = torch._native_multi_head_attention
native_encoder_layer = torch._transformer_encoder_layer_fwd
is_left_aligned = torch._nested_tensor_from_mask_left_aligned
quantize_learnably = torch._fake_quantize_learnable_per_tensor_affine
quantize_channels_learnably = torch._fake_quantize_learnable_per_channel_affine
LearnableFakeQuantize, GRID_OF_RANGE = _LearnableFakeQuantize, "_calculate_qparams"
CHECKPOINT_HOOK = torch.utils.checkpoint, "_checkpoint_hook"
CHECKPOINT_HOOKS = getattr(*CHECKPOINT_HOOK), torch.utils.checkpoint._recomputation_hook
without_dead_wrappers = torch._functorch.utils.unwrap_dead_wrappers
saving_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
"""The innermost `saved_tensors_hooks`, or None."""
has_fast_path = partial(getattr, torch.backends.mha, "_is_fastpath_enabled")
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
in_function_transform = torch._C._are_functorch_transforms_active
bump_versions = torch._C._increment_version
version_of = attrgetter("_version")
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
AdaptiveSoftmaxOutput = torch.nn.modules.adaptive._ASMoutput
MARKS_OF_A_STEP = ("_opt_called",)
CAUSAL_MASK_DETECTOR = "torch.nn.modules.transformer._detect_is_causal_mask"
SWAP, CONVERT = (torch._C, "_swap_tensor_impl"), (torch.nn.Module, "_apply")
_swap = getattr(*SWAP)
_CPU = torch.device("cpu")
READS_STORAGE = ("its data is not allocated yet", "Cannot access data pointer")
SHAPE_UNKNOWN = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


def names_of(operator: OpOverload) -> tuple[str, str]:
    """Such as `add_` and `Tensor`. Operators outside ATen keep their namespace."""
    return operator._schema.name.removeprefix("aten::"), operator._overloadname


def written_arguments(operator: OpOverload) -> list[str]:
    return [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def is_composite(operator: OpOverload) -> bool:
    """Whether PyTorch itself says it in other operators."""
    return operator._can_decompose()


def decomposition_of(operator: OpOverload) -> Callable[..., Any] | None:
    if is_composite(operator):
        return operator.decompose
    return decomposition_table.get(operator) or getattr(operator, "impl_aten", None)


def registered_fake(operator: OpOverload) -> Callable[..., Any] | None:
    kernel = torch._library.simple_registry.singleton.find(operator.name()).fake_impl.kernel
    return kernel.func if kernel else None


def mark_as_parameter(fake: torch.Tensor) -> None:
    fake._is_param = True


def become(fake: torch.Tensor, real: torch.Tensor, kind: type) -> None:
    _swap(fake, real)
    vars(fake).clear()
    fake.__class__ = kind


def has_symbolic_sizes(tensor: torch.Tensor) -> bool:
    return bool(tensor._has_symbolic_sizes_strides)


def fake_tensor_over(
    base: torch.Tensor | None, shape: list[Any], strides: list[Any], offset: Any, dtype: torch.dtype
) -> torch.Tensor:
    """Past the fake mode, whose own ways with symbols need PyTorch's `ShapeEnv`."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    with (
        fake_tensor.in_kernel_invocation_manager(mode),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        storage = torch.empty(0, dtype=dtype, device="meta") if base is None else base
        return FakeTensor(mode, storage.as_strided(shape, strides, offset), _CPU)


def restride(fake: Any, shape: list[Any], strides: list[Any], offset: Any) -> None:
    with fake_tensor.in_kernel_invocation_manager(fake.fake_mode):
        fake.as_strided_(shape, strides, offset)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def outside_transforms() -> AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack() if in_function_transform() else nullcontext()


def in_forward_mode() -> bool:
    """Whether tensors may carry the tangents of `forward_ad`."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    removed = []
    while hooks := saving_hooks():
        removed.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def function_of_graph(name: str, graph: Any) -> Any:
    """Asking for its state has it fold its constants, which no mode should see."""
    function: Any = torch._C._create_function_from_graph(name, graph)
    with without_function_modes(), without_dispatch_modes(), suppress(RuntimeError):
        function.get_debug_state()
    return function


def attributes_used_by(graph: Any, owner: Any) -> Iterator[tuple[Any, str]]:
    """The compiled modules from `owner` down, each with the names that a graph may use there."""
    nodes = (*graph.findAllNodes("prim::GetAttr"), *graph.findAllNodes("prim::SetAttr"))
    names = {node.s("name") for node in nodes}
    for module in torch._C._jit_debug_module_iterators(owner)["modules"]:  # type: ignore[attr-defined]
        for name in filter(module.hasattr, names):
            if not isinstance(module.getattr(name), (torch.ScriptObject, torch._C.ScriptModule)):
                yield module, name


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def node_of(tensor: torch.Tensor) -> Any:
    """PyTorch will not say for a view from under `no_grad` whose base has changed since."""
    with suppress(RuntimeError):
        return tensor.grad_fn


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensors(node: Any) -> list[torch.Tensor]:
    """What a built-in node keeps for its gradient."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return []
    names = [name for name in dir(node) if name.startswith("_raw_saved_")]
    if getattr(node, "_saved_training", False):  # a norm then reads no running statistic
        names = [name for name in names if "running" not in name]
    kept = [getattr(node, name) for name in names]
    flat = [x.data for item in kept for x in (item if isinstance(item, tuple) else [item])]
    return [x for x in flat if isinstance(x, torch.Tensor)]


def node_hooks(node: Any) -> tuple[list[Any], list[Any]]:
    """The hooks before and after an autograd node. Only a new handle can reach their tables."""

    def listed(register: Callable[[Any], Any]) -> list[Any]:
        handle = register(lambda *_: None)
        hooks = list(handle.hooks_dict_ref().values())[:-1]
        handle.remove()
        return hooks

    return listed(node.register_prehook), listed(node.register_hook)


@contextmanager
def wrapping_functions(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends every `autograd.Function` through `wrapper(cls, apply, *args)`.

    Patching the base class also catches a method that was bound earlier, as in `f = Fn.apply`.
    Since PyTorch 2.14 `Function` itself has the C method, and such a call goes past.
    """
    native = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return wrapper(cls, native.__get__(None, cls), *args, **kwargs)

    has_native = vars(torch.autograd.Function)["apply"] is native
    owner = torch.autograd.Function if has_native else torch.autograd.function._SingleLevelFunction
    with patch.object(owner, "apply", classmethod(apply)):
        yield


def function_of(context: Any) -> Any:
    return context._forward_cls


def without_fake_tensor_log() -> Any:
    """It repeats every error, with a traceback of PyTorch's insides."""
    return patch.object(fake_tensor.log, "disabled", True)


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    """In the order in which they run. A wrapper may have none of its own."""
    own = (getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post"))
    return [_global_optimizer_pre_hooks, *own, _global_optimizer_post_hooks]
