"""The operations that PyTorch rewrites for Kiln, in terms of those that Kiln has rules for.

An operation is listed only if all of its parts fuse. Any other is better left whole: it then gives
eager's result at eager's speed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._prims_common import compute_elementwise_output_strides, is_contiguous_or_false
from torch.utils._pytree import tree_leaves

from kiln._torch.inspection import overlaps
from kiln._torch.rules import RULES, overloads
from kiln._torch.symbols import hint_of
from kiln._torch.values import is_plain

_ACTIVATIONS = """
    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward
    log_sigmoid_backward log_sigmoid_forward logit logit_backward mish mish_backward
    native_dropout_backward _prelu_kernel _prelu_kernel_backward _safe_softmax softplus
    softplus_backward softshrink threshold
"""
_ARITHMETIC = """
    addcdiv addcmul addr deg2rad frac heaviside isneginf isposinf lerp linalg_cross logaddexp2
    nan_to_num rad2deg sinc special_entr special_xlog1py xlogy
"""
_REDUCTIONS = """
    aminmax count_nonzero dist linalg_vector_norm nansum norm renorm trace _weight_norm_interface
"""
_LOSSES = """
    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
    soft_margin_loss_backward
"""
_ARRANGEMENTS = """
    alias_copy block_diag channel_shuffle diag_embed diagonal_copy expand_copy eye im2col
    narrow_copy permute_copy pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    rot90 select_backward slice_backward split_with_sizes_copy squeeze_copy stack t_copy
    transpose_copy tril triu unbind_copy unfold_copy unsqueeze_copy view_copy
"""
# The vendors' batch norms become the native one.
_NORMS = "cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward"

# Eager lays out their results like their first operand, as for any elementwise function. PyTorch's
# descriptions of them follow whichever operand a formula happens to begin with.
_MISLAID = """
    copysign floor_divide heaviside lerp logaddexp logaddexp2 special_xlog1py xlogy addcdiv addcmul
    div.Tensor_mode
"""
# Their formulas round otherwise than eager does, which shows in integers.
_RANGES = "linspace logspace"
# What optimisers apply to lists of tensors. Taken apart, a whole update of a tensor is one kernel.
_FOR_EACH = {
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    **{name: name for name in ("abs", "add", "addcdiv", "addcmul", "clamp_max", "clamp_min")},
    **{name: name for name in ("copy", "div", "exp", "lerp", "mul", "neg", "pow", "reciprocal")},
    **{name: name for name in ("rsqrt", "sign", "sqrt", "sub", "zero")},
}
_SCATTERS = "diagonal_scatter select_scatter slice_scatter"


def _where_it_fuses(rewrite: Callable[..., Any]) -> Any:
    """Formulas may refuse sizes that depend on data, and gain nothing on types that Kiln lacks."""

    def attempt(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if all(is_plain(x) and None not in map(hint_of, x.shape) for x in tensors):
            return rewrite(*args, **kwargs)
        return NotImplemented

    return attempt


def _for_floats(rewrite: Callable[..., Any]) -> Any:
    def attempt(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        return rewrite(*args, **kwargs) if dtype.is_floating_point else NotImplemented

    return attempt


def _one_by_one(name: str) -> Any:
    single = getattr(torch.ops.aten, name)

    def for_each(*args: Any, **kwargs: Any) -> Any:
        if name in ("addcdiv", "addcmul") and len(args) > 3 and torch.is_tensor(args[3]):
            return NotImplemented  # the factors are the elements of one tensor
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        if name in ("addcdiv", "addcmul") and len(args) > 3:
            return [single(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]
        return [single(*row, **kwargs) for row in zip(*columns, strict=True)]

    return for_each


def _in_eager_layout(op: torch._ops.OpOverload, rewrite: Callable[..., Any] | None) -> Any:
    def lay_out(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.dim() > 0]
        if len(tensors) < 2 or all(map(is_contiguous_or_false, tensors)):
            return NotImplemented if rewrite is None else rewrite(*args, **kwargs)
        strides = compute_elementwise_output_strides(*torch.broadcast_tensors(*tensors))
        # Kiln fuses these copies away.
        plain = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in args]
        result = op(*plain, **kwargs)
        return torch.ops.aten.copy(result.new_empty_strided(result.shape, strides), result)

    return lay_out


def _on_distinct_elements(op: torch._ops.OpOverload) -> Any:
    """PyTorch describes a scatter into an expanded tensor as expanded, which it cannot be."""

    def scatter(base: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return op(base.clone(), *args, **kwargs) if overlaps(base) else NotImplemented

    return scatter


@functools.cache
def decompositions() -> dict[torch._ops.OpOverload, Callable[..., Any]]:
    names = (_ACTIVATIONS, _ARITHMETIC, _REDUCTIONS, _LOSSES, _ARRANGEMENTS, _NORMS, _RANGES)
    table = get_decompositions(overloads(" ".join(names)))
    table = {op: rewrite for op, rewrite in table.items() if op not in RULES}
    table |= {op: _for_floats(table[op]) for op in overloads(_RANGES) if op in table}
    table |= {op: _in_eager_layout(op, table.get(op)) for op in overloads(_MISLAID)}
    for name, single in _FOR_EACH.items():
        table |= dict.fromkeys(overloads(f"_foreach_{name}"), _one_by_one(single))
    table = {op: _where_it_fuses(rewrite) for op, rewrite in table.items()}
    return table | {op: _on_distinct_elements(op) for op in overloads(_SCATTERS)}
