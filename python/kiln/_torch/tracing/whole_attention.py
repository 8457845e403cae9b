"""Takes over `scaled_dot_product_attention` before PyTorch chooses a kernel or takes it apart."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kiln._base.torch_compat import (
    FunctionalTensor,
    TorchDispatchMode,
    composite_in_cpp,
    composite_in_python,
    detect_fake_mode,
    disable_current_modes,
    dual_level_of,
    opname_of,
    transform_depth,
)
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import HALVES, is_plain
from kiln._torch.rules.attention import MAX_HEAD_SIZE, has_few_queries
from kiln._torch.rules.attention_operators import in_order, order_of

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_TENSOR_CORES = (8, 0)  # the first compute capability with those that Kiln uses
_MAX_FAST_HEAD = 128  # larger ones leave a GPU's registers room only for small tiles
_ONE_TILE = 64  # of queries, which leave nothing to skip


class _Choice(NamedTuple):
    """What PyTorch would do with a call."""

    has_kernel: bool  # if not, it stores the scores in float32
    masks_finitely: bool  # it adds a large number for a boolean mask, as it does for cuDNN
    order: list[int]  # of the result's axes


class _KernelFinder(TorchDispatchMode):  # type: ignore[misc]
    has_kernel = False
    masks_finitely = False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = opname_of(op)
        self.has_kernel |= name.startswith("_scaled_dot_product") and not name.endswith("_math")
        self.masks_finitely |= name == "scalar_tensor" and -math.inf < args[0] < 0
        return op(*args, **(kwargs or {}))


def _ask_pytorch(tensors: Sequence[Tensor | None], causal: bool, grouped: bool) -> _Choice:
    layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]
    device = next(x.device for x in tensors if x is not None)

    def like(shape: Any, strides: Any, dtype: torch.dtype, requires_grad: bool) -> Tensor:
        options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        return torch.empty_strided(shape, strides, **options)

    with disable_current_modes(), detect_fake_mode(), torch.no_grad(), _KernelFinder() as finder:
        fakes = [layout and like(*layout) for layout in layouts]
        result = composite_in_cpp(_ATTENTION, *fakes, 0.0, causal, enable_gqa=grouped)
        return _Choice(finder.has_kernel, finder.masks_finitely, order_of(result))


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether these are plain operands, which need no broadcasting and which eager accepts."""
    operands = (query, key, value)
    tensors = [x for x in (*operands, mask) if x is not None]
    if not all(
        type(x) is FunctionalTensor
        and is_plain(x)
        and x.device == query.device
        and all(map(hint_of, x.shape))
        for x in tensors
    ) or not all(x.dim() == 4 and x.dtype == query.dtype for x in operands):
        return False
    if mask is not None:
        scores = (*query.shape[:3], key.shape[2])
        pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
        if mask.dtype not in (torch.bool, query.dtype) or not 2 <= mask.dim() <= 4:
            return False
        if not all(size in (1, wanted) for size, wanted in pairs):
            return False
    heads = query.shape[1], key.shape[1]
    return bool(
        all(hint_of(x.shape[3]) <= MAX_HEAD_SIZE for x in operands)  # type: ignore[operator]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and key.shape[:3] == value.shape[:3]
        and (heads[0] % heads[1] == 0 if grouped else heads[0] == heads[1])
    )


def has_fast_tiles(query: Tensor) -> bool:
    """Whether Kiln's kernel for many queries beats a library's products with stored scores."""
    if query.is_cpu:
        return bool(query.dtype in (*HALVES, torch.float32, torch.float64))
    return bool(
        query.is_cuda
        and query.dtype in HALVES
        and not torch.version.hip
        and torch.cuda.get_device_capability(query.device) >= _TENSOR_CORES
    )


def _beats_kernel(query: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """PyTorch's kernels read a bias for every score, but give its gradient without storing more."""
    if query.is_cuda:
        # With symbolic lengths, Kiln's kernels take twice as long.
        is_fixed = all(type(x.shape[2]) is int for x in (query, value))
        return bool(
            mask is not None
            and not mask.requires_grad
            and is_fixed
            and query.shape[2] > _ONE_TILE
            and max(query.shape[3], value.shape[3]) <= _MAX_FAST_HEAD
        )
    # On a CPU they also skip less of a causal mask, but may have instructions for 16-bit products.
    if query.dtype in HALVES:
        return bool(torch.backends.cpu.get_cpu_capability() == "AVX2")
    return causal or mask is not None


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return bool(transform_depth() > 0 or dual_level_of(torch.autograd.forward_ad) >= 0)


def _may_choose() -> bool:
    """A user who has ruled out kernels wants the others, or an error."""
    settings = torch.backends.cuda
    return (
        bool(settings.math_sdp_enabled() and settings.flash_sdp_enabled()) and not is_transformed()
    )


def _with_empty_rows_open(mask: Tensor) -> Tensor:
    """A softmax is the same if all of its scores are lowered by one number."""
    for axis, stride in enumerate(mask.stride()):
        if type(stride) is int and stride == 0:
            mask = mask.narrow(axis, 0, 1)
    return mask | ~mask.any(-1, keepdim=True)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
        mask, causal, scale = options
        # Beside a huge bias, the log-sum-exp would have lost the softmax's total.
        has_bias = mask is not None and mask.is_floating_point()
        names = ["max", "log_total"] if has_bias else ["log_sum_exp"]
        result, *statistics = torch.ops.kiln_prims.attention.default(
            query, key, value, *options, names, order_of(query)
        )
        ctx.save_for_backward(query, key, value, mask, result, *statistics)
        ctx.options = causal, scale
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, result, *statistics = ctx.saved_tensors
        saved = query, key, value, mask, *ctx.options, result, statistics
        gradients = torch.ops.kiln_prims.attention_backward.default(
            *saved, gradient, ctx.needs_input_grad[3]
        )
        return (*gradients, None, None, None)[:6]


def _attend(
    choices: dict[str, _Choice],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    mask, causal, grouped = attn_mask, is_causal, enable_gqa
    as_pytorch_does = functools.partial(
        composite_in_cpp,
        _ATTENTION,
        query,
        key,
        value,
        mask,
        dropout_p,
        causal,
        scale=scale,
        enable_gqa=grouped,
    )
    tensors = query, key, value, mask
    if not (
        dropout_p == 0
        and not (causal and mask is not None)
        and _may_choose()
        and _fits(*tensors, grouped)
        and has_fast_tiles(query)
        and not has_few_queries(query)
        and (scale is None or 0 < scale < math.inf)
    ):
        return as_pytorch_does()
    layouts = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors if x is not None]
    question = repr((layouts, query.device, causal, grouped))
    if question not in choices:
        choices[question] = _ask_pytorch(tensors, causal, grouped)
    choice = choices[question]
    if choice.has_kernel and not _beats_kernel(query, value, mask, causal):
        return as_pytorch_does()

    if choice.masks_finitely and mask is not None:
        mask = _with_empty_rows_open(mask)
    # The kernels are made for one size of heads, which `int` has Dynamo guard.
    size, _ = int(query.shape[3]), int(value.shape[3])
    options = mask, causal, size**-0.5 if scale is None else scale
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        result = _Attention.apply(query, key, value, *options)
    else:
        attention = torch.ops.kiln_prims.attention.default
        (result,) = attention(query, key, value, *options, [], order_of(query))
    # Most callers go back to the queries' layout, and the two copies then cancel.
    return result if order_of(result) == choice.order else in_order(result, choice.order)


def keeping_attention_whole() -> contextlib.AbstractContextManager[None]:
    return composite_in_python(_ATTENTION, functools.partial(_attend, {}))
