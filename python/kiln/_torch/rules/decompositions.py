"""The operations that PyTorch rewrites for Kiln, in terms of those that Kiln has rules for.

An operation is listed only if all of its parts fuse. Any other is better left whole: it then gives
eager's result at eager's speed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._base.torch_compat import (
    OpOverload,
    get_decompositions,
    is_contiguous_or_false,
    suggest_memory_format,
    tree_leaves,
)
from kiln._torch.fx.inspection import overlaps
from kiln._torch.fx.miniatures import Answer, ask_eager
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import FLOAT8, holds, is_plain, is_rounded
from kiln._torch.rules import convolutions
from kiln._torch.rules.formulas import FORMULAS
from kiln._torch.rules.table import MEAN, RULES, overloads, working_type

aten = torch.ops.aten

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
    mse_loss mse_loss_backward smooth_l1_loss soft_margin_loss
    soft_margin_loss_backward
"""
_ARRANGEMENTS = """
    alias_copy block_diag channel_shuffle diag_embed diagonal_copy expand_copy eye narrow_copy
    permute_copy pixel_shuffle pixel_unshuffle rot90 select_backward slice_backward
    split_with_sizes_copy squeeze_copy stack t_copy transpose_copy tril triu unbind_copy unfold_copy
    unsqueeze_copy view_copy _unsafe_masked_index _unsafe_masked_index_put_accumulate
    _chunk_cat.default
"""
# The vendors' batch norms become the native one.
_NORMS = "cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward"

# Their formulas round otherwise than eager does, which shows in integers.
_RANGES = "linspace logspace"
_STEPS = "hardtanh_backward softshrink threshold"
# What optimisers apply to lists of tensors. Taken apart, a whole update of a tensor is one kernel.
_FOR_EACH = {
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    **{name: name for name in ("abs", "add", "addcdiv", "addcmul", "clamp_max", "clamp_min")},
    **{name: name for name in ("copy", "div", "exp", "lerp", "mul", "neg", "pow", "reciprocal")},
    **{name: name for name in ("rsqrt", "sign", "sqrt", "sub", "zero")},
}
_SCATTERS = "diagonal_scatter select_scatter slice_scatter"


def with_positive_axes(op: object, args: Sequence[Any]) -> Sequence[Any]:
    """PyTorch's formula for a norm keeps an axis of size 1 that is counted from the end."""
    if op is not aten.linalg_vector_norm.default or len(args) < 3 or not args[2]:
        return args
    x, order, dims, *rest = args
    return x, order, [dim + x.dim() if -x.dim() <= dim < 0 else dim for dim in dims], *rest


def as_in_eager(
    result: Any, answer: Answer, fill: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> Any:
    """Replaces each part of the wrong type or layout with `fill(an empty right one, the part)`."""
    parts = list(result) if isinstance(result, list | tuple) else [result]
    is_changed = False
    for at, (part, real) in enumerate(zip(parts, answer.results, strict=False)):
        if real is None or not is_plain(part):
            continue
        order = real.order_for(part)
        if order is not None:
            like = part.new_empty([part.shape[axis] for axis in order])
            strides = [like.stride(order.index(axis)) for axis in range(part.dim())]
        elif real.dtype != part.dtype:
            strides = part.stride()
        else:
            continue
        parts[at] = fill(part.new_empty_strided(part.shape, strides, dtype=real.dtype), part)
        is_changed = True
    if not is_changed:
        return result
    return tuple(parts) if isinstance(result, list | tuple) else parts[0]


def _where_it_is_right(op: OpOverload, rewrite: Callable[..., Any]) -> Any:
    """Formulas may refuse sizes that depend on data, and gain nothing on types that Kiln lacks.

    They also accept more than eager does, and have their own way with numbers out of range.
    """

    def attempt(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if not all(is_plain(x) and None not in map(hint_of, x.shape) for x in tensors):
            return NotImplemented
        if any(x.dtype in FLOAT8 for x in tensors) and op not in overloads(_ARRANGEMENTS):
            return NotImplemented
        floats = [x.dtype for x in tensors[:1] if x.dtype.is_floating_point]
        if not all(holds(dtype, x) for x in leaves if isinstance(x, float) for dtype in floats):
            return NotImplemented
        answer = ask_eager(op, args, kwargs)
        result = (
            NotImplemented if answer.refuses else rewrite(*with_positive_axes(op, args), **kwargs)
        )
        return as_in_eager(result, answer, aten.copy)  # Kiln fuses such a copy away

    return attempt


def _for_floats(rewrite: Callable[..., Any]) -> Any:
    def attempt(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        return rewrite(*args, **kwargs) if dtype.is_floating_point else NotImplemented

    return attempt


def _for_exact_bounds(rewrite: Callable[..., Any]) -> Any:
    """Whether eager compares with a bound in 16 bits or in float32 depends on the device."""

    def attempt(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        bounds = [each for each in (*args, *kwargs.values()) if not torch.is_tensor(each)]
        is_exact = not any(is_rounded(x.dtype, bound) for bound in bounds)
        return rewrite(x, *args, **kwargs) if is_exact else NotImplemented

    return attempt


def _on_cpu(rewrite: Callable[..., Any]) -> Any:
    """For an operation on a list, of which a GPU makes one launch."""

    def attempt(tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        return rewrite(tensors, *args, **kwargs) if tensors[0].is_cpu else NotImplemented

    return attempt


def _softshrink_gradient(gradient: torch.Tensor, x: torch.Tensor, bound: float) -> Any:
    return torch.where(x.abs() <= bound, 0, gradient)


def _one_by_one(name: str) -> Any:
    single = getattr(aten, name)

    def for_each(*args: Any, **kwargs: Any) -> Any:
        if name in ("addcdiv", "addcmul") and len(args) > 3 and torch.is_tensor(args[3]):
            return NotImplemented  # the factors are the elements of one tensor
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        if name in ("addcdiv", "addcmul") and len(args) > 3:
            return [single(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]
        return [single(*row, **kwargs) for row in zip(*columns, strict=True)]

    return for_each


def _smooth_l1_gradient(
    gradient: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float
) -> Any:
    """PyTorch's own formula takes the sign of the difference, which hides a NaN."""
    if beta == 0 or not all(each.dtype == x.dtype for each in (gradient, target)):
        return NotImplemented
    wide = [each.to(working_type(x.dtype)) for each in (gradient, x, target)]
    slope = ((wide[1] - wide[2]) / beta).clamp(-1, 1) * wide[0]
    return (slope / x.numel() if reduction == MEAN else slope).to(x.dtype)


def _random_slopes(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager's result is contiguous, and that of the functional form is not."""
    if is_contiguous_or_false(x):
        return NotImplemented
    return aten.rrelu_with_noise_functional(x.contiguous(), *args, **kwargs)


def _unpooled(x: torch.Tensor, indices: torch.Tensor, sizes: Sequence[int], *window: Any) -> Any:
    """Along two axes, eager keeps the channels last on the CPU. Along three it takes a window."""
    rank = 3 if window else 2
    is_valid = (
        len(sizes) == rank
        and x.dim() - rank in (1, 2)
        and all(len(each) == rank for each in window)
        and all(step > 0 for each in window[:1] for step in each)
        and (indices.dtype, indices.device, indices.shape) == (torch.int64, x.device, x.shape)
        and all((hint_of(size) or 0) > 0 for size in (*sizes, *x.shape[1:]))
    )
    is_plain_float = is_plain(x) and x.is_floating_point()
    if not (is_valid and is_plain_float) or torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    planes = x.new_zeros((*x.shape[:-rank], math.prod(sizes)))
    result = planes.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).unflatten(-1, sizes)
    if x.is_cpu and rank == 2:
        return result.contiguous(memory_format=suggest_memory_format(x))
    return result


def _on_distinct_elements(op: OpOverload) -> Any:
    """PyTorch describes a scatter into an expanded tensor as expanded, which it cannot be."""

    def scatter(base: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return op(base.clone(), *args, **kwargs) if overlaps(base) else NotImplemented

    return scatter


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    names = (_ACTIVATIONS, _ARITHMETIC, _REDUCTIONS, _LOSSES, _ARRANGEMENTS, _NORMS, _RANGES)
    table = get_decompositions(overloads(" ".join(names)))
    table = {op: rewrite for op, rewrite in table.items() if op not in RULES}
    table |= {op: _for_floats(table[op]) for op in overloads(_RANGES) if op in table}
    table |= {op: _on_cpu(table[op]) for op in overloads("_chunk_cat") if op in table}
    table |= FORMULAS
    table[aten.smooth_l1_loss_backward.default] = _smooth_l1_gradient
    table[aten.softshrink_backward.default] = _softshrink_gradient
    table |= {op: _for_exact_bounds(table[op]) for op in overloads(_STEPS) if op in table}
    for name, single in _FOR_EACH.items():
        table |= dict.fromkeys(overloads(f"_foreach_{name}"), _one_by_one(single))
    table = {op: _where_it_is_right(op, rewrite) for op, rewrite in table.items()}
    table[aten.convolution.default] = convolutions.without_bias
    table[aten.convolution_backward.default] = convolutions.gradients_in_parts
    table[aten.max_unpool2d.default] = table[aten.max_unpool3d.default] = _unpooled
    table[aten.rrelu_with_noise_functional.default] = _random_slopes
    return table | {op: _on_distinct_elements(op) for op in overloads(_SCATTERS)}
