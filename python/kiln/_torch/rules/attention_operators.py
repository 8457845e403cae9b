"""Kiln's own operators for attention and its gradient, in the namespace `kiln_prims`.

Scores are ordinary tensors of [batch, heads, queries, keys], so that any pointwise operator may
change them between two steps. The rules in attention_steps.py store none of them. The kernels here
do, and serve the calls that Kiln's cannot. An `order` lists a result's axes from the outermost in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from kiln._torch.fx.symbols import hint_of
from kiln._torch.rules.table import working_type

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

_library = torch.library.Library("kiln_prims", "FRAGMENT")
_SCORES = "Tensor products, Tensor values, Tensor? mask"  # as in ops/attention.h
_SCALED = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale"


def order_of(x: Tensor) -> list[int]:
    """The last axis stays last, and the expanded ones come first."""
    strides = [hint_of(stride) or math.inf for stride in x.stride()[:-1]]
    return [*sorted(range(len(strides)), key=lambda axis: -strides[axis]), len(strides)]


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` or a copy, dense, with its axes in this order."""
    return x.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


def _operator(schema: str, describe: Callable[..., Any]) -> Callable[[_Kernel], _Kernel]:
    def define(kernel: _Kernel) -> _Kernel:
        name = _library.define(schema)
        # The last two are for batches of gradients.
        for key in ("CompositeExplicitAutograd", "Batched", "FuncTorchBatchedDecomposition"):
            _library.impl(name, kernel, key)
        torch.library.register_fake(f"kiln_prims::{name}", describe, lib=_library)
        return kernel

    return define


# ---- What tracing learns of the results


def _empty(like: Tensor, shape: Sequence[Any], order: Sequence[int]) -> Tensor:
    dense = like.new_empty([shape[axis] for axis in order])
    return like.new_empty_strided(shape, [dense.stride(order.index(x)) for x in range(len(order))])


def _like_products(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((*a.shape[:3], b.shape[2]), dtype=working_type(a.dtype))


def _like_attended(by_query: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    *_, statistics, order = rest
    rows, wide = by_query.shape[:3], working_type(value.dtype)
    result = _empty(value, (*rows, value.shape[3]), order)
    return [result, *(value.new_empty((*rows, 1), dtype=wide) for _ in statistics)]


def _like_score_gradient(_scores: Tensor, value: Tensor, result: Tensor, *_: object) -> Any:
    return _like_products(result, value), _like_products(result, value)


def _like_sum_over_keys(products: Tensor, *rest: Any) -> Tensor:
    *_, x, _scale, order = rest
    return _empty(x, (*products.shape[:3], x.shape[3]), order)


def _like_sum_over_queries(products: Tensor, *rest: Any) -> Tensor:
    *_, x, _scale, heads, order = rest
    return _empty(x, (products.shape[0], heads, products.shape[3], x.shape[3]), order)


def _like_sum_weights(products: Tensor, _values: Tensor, _mask: object, axes: list[int]) -> Tensor:
    return products.new_empty([1 if at in axes else n for at, n in enumerate(products.shape)])


def _like_gradients(query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any) -> Any:
    gradients = [_empty(x, x.shape, order_of(x)) for x in (query, key, value)]
    *_, to_bias = rest
    return [*gradients, mask.new_empty(mask.shape)] if to_bias else gradients


# ---- The steps, which flex_attention and written-out attention become


def _product(a: Tensor, b: Tensor) -> Tensor:
    wide, shared = working_type(a.dtype), a.shape[1] // b.shape[1]
    with torch.autocast(a.device.type, enabled=False):
        return a.to(wide) @ b.to(wide).repeat_interleave(shared, 1)


def _masked(products: Tensor, values: Tensor, mask: Tensor | None, fill: float) -> Tensor:
    values = values.to(products.dtype).expand(products.shape)
    return values if mask is None else torch.where(mask, values, fill)


def _shift(statistic: Tensor) -> Tensor:
    return statistic.masked_fill(statistic == -math.inf, 0)


@_operator("attention_products(Tensor a, Tensor b) -> Tensor", _like_products)
def _products(a: Tensor, b: Tensor) -> Tensor:
    return _product(a, b.transpose(2, 3))


@_operator(
    f"attend({_SCORES}, Tensor value, str[] statistics, int[] order) -> Tensor[]",
    lambda products, _values, _mask, *rest: _like_attended(products, *rest),
)
def _attend(
    products: Tensor,
    values: Tensor,
    mask: Tensor | None,
    value: Tensor,
    statistics: list[str],
    order: list[int],
) -> list[Tensor]:
    scores = _masked(products, values, mask, -math.inf)
    greatest = scores.amax(-1, keepdim=True)
    terms = (scores - _shift(greatest)).exp()
    total = terms.sum(-1, keepdim=True)
    result = _sum_over_keys(products, terms / total, greatest != -math.inf, value, 1.0, order)
    known = {"max": greatest, "log_total": total.log(), "log_sum_exp": greatest + total.log()}
    return [result, *(known[name] for name in statistics)]


@_operator(
    "score_gradient(Tensor scores, Tensor value, Tensor result, Tensor[] statistics, "
    "Tensor gradient, Tensor? of_log_sum_exp) -> (Tensor, Tensor)",
    _like_score_gradient,
)
def _score_gradient(
    scores: Tensor,
    value: Tensor,
    result: Tensor,
    statistics: list[Tensor],
    gradient: Tensor,
    of_log_sum_exp: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The probabilities, and the gradient of the scores."""
    slopes = _products(gradient, value)
    probabilities = functools.reduce(torch.sub, map(_shift, statistics), scores).exp()
    probabilities = probabilities.to(slopes.dtype).expand(slopes.shape).contiguous()
    mean = (gradient.to(slopes.dtype) * result).sum(-1, keepdim=True)
    mean = mean if of_log_sum_exp is None else mean - of_log_sum_exp
    return probabilities, probabilities * (slopes - mean)


@_operator(
    f"sum_over_keys({_SCORES}, Tensor x, float scale, int[] order) -> Tensor", _like_sum_over_keys
)
def _sum_over_keys(
    products: Tensor, values: Tensor, mask: Tensor | None, x: Tensor, scale: float, order: list[int]
) -> Tensor:
    return in_order((_product(_masked(products, values, mask, 0), x) * scale).to(x.dtype), order)


@_operator(
    f"sum_over_queries({_SCORES}, Tensor x, float scale, SymInt heads, int[] order) -> Tensor",
    _like_sum_over_queries,
)
def _sum_over_queries(
    products: Tensor,
    values: Tensor,
    mask: Tensor | None,
    x: Tensor,
    scale: float,
    heads: int,
    order: list[int],
) -> Tensor:
    sums = _product(_masked(products, values, mask, 0).transpose(2, 3), x)
    sums = sums.reshape(sums.shape[0], heads, -1, *sums.shape[2:]).sum(2)
    return in_order((sums * scale).to(x.dtype), order)


@_operator(f"sum_weights({_SCORES}, int[] axes) -> Tensor", _like_sum_weights)
def _sum_weights(products: Tensor, values: Tensor, mask: Tensor | None, axes: list[int]) -> Tensor:
    weights = _masked(products, values, mask, 0)
    return (weights.sum(axes, keepdim=True) if axes else weights.clone()).contiguous()


# ---- scaled_dot_product_attention, whose two halves autograd sees whole


def _scaled_scores(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    products = _products(query, key)
    if causal:
        mask = products.new_ones(products.shape[2:], dtype=torch.bool).tril()
    if mask is None or mask.dtype == torch.bool:
        return products, products * scale, mask
    return products, products * scale + mask, None


@_operator(
    f"attention({_SCALED}, str[] statistics, int[] order) -> Tensor[]",
    lambda query, _key, *rest: _like_attended(query, *rest),
)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    statistics: list[str],
    order: list[int],
) -> list[Tensor]:
    return _attend(*_scaled_scores(query, key, mask, causal, scale), value, statistics, order)


@_operator(
    f"attention_backward({_SCALED}, Tensor result, Tensor[] statistics, Tensor gradient, "
    "bool to_bias) -> Tensor[]",
    _like_gradients,
)
def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given: Any,
    causal: bool,
    scale: float,
    result: Tensor,
    statistics: list[Tensor],
    gradient: Tensor,
    to_bias: bool,
) -> list[Tensor]:
    products, scores, mask = _scaled_scores(query, key, given, causal, scale)
    weights, slopes = _score_gradient(scores, value, result, statistics, gradient, None)
    heads = key.shape[1]
    gradients = [
        _sum_over_keys(products, slopes, mask, key, scale, order_of(query)),
        _sum_over_queries(products, slopes, mask, query, scale, heads, order_of(key)),
        _sum_over_queries(products, weights, mask, gradient, 1.0, heads, order_of(value)),
    ]
    return [*gradients, slopes.sum_to_size(given.shape).to(given.dtype)] if to_bias else gradients
