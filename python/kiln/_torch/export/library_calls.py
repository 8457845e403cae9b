"""Attention and convolutions in Kiln's own terms, where `torch.compile` would call a library."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from kiln._base.torch_compat import TorchDispatchMode
from kiln._torch.export.inputs import order_of
from kiln._torch.fx.values import HALVES, is_empty
from kiln._torch.rules import attention_operators

aten = torch.ops.aten

_FLOATS = (*HALVES, torch.float32, torch.float64)


def _are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def attention(
    exported: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Its result is laid out as the `exported` one, on which later views rely."""
    batch = -3 if enable_gqa else -2
    is_usual = (
        query.dim() >= 3
        and _are_equal(query.shape[:batch], key.shape[:batch])
        and _are_equal(key.shape[:-1], value.shape[:-1])
        and type(query.shape[-1]) is int
        and not any(map(is_empty, (query, key, value)))
        and query.dtype in _FLOATS
        and not torch.is_autocast_enabled(query.device.type)
        and dropout_p == 0
        and (scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf))
    )
    operands, order = (query, key, value, attn_mask), attention_operators.order_of(exported)
    if is_usual:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return torch.ops.kiln_prims.attention.default(*operands, is_causal, scale, [], order)[0]
    with sdpa_kernel(SDPBackend.MATH):
        result = aten.scaled_dot_product_attention(
            *operands, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return attention_operators.in_order(result, order)


def _convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Any:
    """A product of the filters with the windows, for each group."""
    rank = weight.dim() - 2
    if transposed or x.dim() != weight.dim() or x.dtype not in _FLOATS:
        return NotImplemented
    stride, padding, dilation = (
        [*each] * (rank // len(each)) for each in (stride, padding, dilation)
    )
    windows = aten.constant_pad_nd(x, [width for width in padding[::-1] for _ in range(2)])
    for axis, (side, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True)):
        windows = windows.unfold(2 + axis, (side - 1) * gap + 1, step)[..., ::gap]
    count, _, *grid = windows.shape[: x.dim()]
    # [groups, positions, channels of the group and places in the window]
    windows = windows.unflatten(1, (groups, weight.shape[1]))
    windows = windows.permute(1, 0, *range(3, 3 + rank), 2, *range(3 + rank, 3 + 2 * rank))
    filters = weight.flatten(1).unflatten(0, (groups, -1))
    rows = windows.reshape(groups, count * math.prod(grid), filters.shape[-1])
    if bias is None:
        result = rows @ filters.mT
    else:
        result = torch.baddbmm(bias.view(groups, 1, -1), rows, filters.mT)
    result = result.transpose(0, 1).reshape(count, *grid, weight.shape[0]).movedim(-1, 1)
    is_channels_last = any(order_of(each)[-1] == 1 and each.shape[1] > 1 for each in (x, weight))
    return result if rank > 1 and is_channels_last else result.contiguous()


class _OwnConvolutions(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _convolution(*args) if op is aten.convolution.default else NotImplemented
        return op(*args, **(kwargs or {})) if result is NotImplemented else result


def convolve(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs any form of convolution, which PyTorch first brings into the one general form."""
    with _OwnConvolutions():
        return op(*args, **kwargs)
