"""Kiln's own operators for attention and its gradient, and their rules.

Scores are ordinary tensors of [batch, heads, queries, keys], so that any pointwise operator may
change them between two of these. The builder then stores none of them. The kernels here do, and
serve the calls that Kiln's cannot.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._errors import KilnValueError
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import DTYPES, Tensor, UnsupportedError
from kiln._torch.rules.table import Lowering, rule, working_type

_Real = torch.Tensor
_Scores = tuple[int, int, int | None]

_library = torch.library.Library("kiln_prims", "FRAGMENT")
_SCORES = "Tensor products, Tensor values, Tensor? mask"
_SCALED = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale"


def _operator(schema: str, kernel: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Defines it, and takes its rule."""
    name = _library.define(schema)
    # The last two are for batches of gradients.
    for key in ("CompositeExplicitAutograd", "Batched", "FuncTorchBatchedDecomposition"):
        _library.impl(name, kernel, key)

    def register(lower: Callable[..., Any]) -> None:
        @rule(f"kiln_prims::{name}.default")
        @functools.wraps(lower)
        def declining(*args: Any) -> Any:
            try:
                return lower(*args)
            except KilnValueError:
                raise UnsupportedError("shapes that do not fit") from None

    return register


def order_of(x: _Real) -> list[int]:
    """Its axes from the outermost in. The last stays last, and the expanded ones come first."""
    strides = [hint_of(stride) or math.inf for stride in x.stride()[:-1]]
    return [*sorted(range(len(strides)), key=lambda axis: -strides[axis]), len(strides)]


def in_order(x: _Real, order: Sequence[int]) -> _Real:
    """`x` or a copy, dense, with its axes in this order."""
    return x.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


def _empty(like: _Real, shape: Sequence[Any], order: Sequence[int]) -> _Real:
    dense = like.new_empty([shape[axis] for axis in order])
    return like.new_empty_strided(shape, [dense.stride(order.index(x)) for x in range(len(order))])


def unexpanded(to: Lowering, x: Tensor) -> int:
    """A bias that is the same for all heads would otherwise be read for each."""
    tensor = x.id
    for axis, stride in enumerate(x.fake.stride()):
        if type(stride) is int and stride == 0:
            tensor = to.builder.read_run(tensor, (axis, 0, 1, 1))
    return tensor


def _ids(products: Tensor, values: Tensor, mask: Tensor | None) -> _Scores:
    return products.id, values.id, mask and mask.id


# ---- The kernels that store the scores


def _wide(x: _Real, heads: int) -> _Real:
    return x.to(working_type(x.dtype)).repeat_interleave(heads // max(x.shape[1], 1), 1)


def _masked(products: _Real, values: _Real, mask: _Real | None, fill: float) -> _Real:
    values = values.to(products.dtype).expand(products.shape)
    return values if mask is None else torch.where(mask, values, fill)


def _shift(statistic: _Real) -> _Real:
    return statistic.masked_fill(statistic == -math.inf, 0)


def _products(a: _Real, b: _Real) -> _Real:
    with torch.autocast(a.device.type, enabled=False):
        return _wide(a, a.shape[1]) @ _wide(b, a.shape[1]).transpose(2, 3)


def _attend(*args: Any) -> list[_Real]:
    products, values, mask, value, names, order = args
    scores = _masked(products, values, mask, -math.inf)
    greatest = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
    terms = (scores - _shift(greatest)).exp()
    total = terms.sum(-1, keepdim=True)
    result = _sum_over_keys(products, terms / total, greatest != -math.inf, value, 1.0, order)
    known = {"max": greatest, "log_total": total.log(), "log_sum_exp": greatest + total.log()}
    return [result, *(known[name] for name in names)]


def _score_gradient(*args: Any) -> tuple[_Real, _Real]:
    scores, value, result, statistics, gradient, of_log_sum_exp = args
    slopes = _products(gradient, value)
    probabilities = functools.reduce(torch.sub, map(_shift, statistics), scores).exp()
    probabilities = probabilities.to(slopes.dtype).expand_as(slopes).contiguous()
    mean = (gradient.to(slopes.dtype) * result).sum(-1, keepdim=True)
    mean = mean if of_log_sum_exp is None else mean - of_log_sum_exp
    return probabilities, probabilities * (slopes - mean)


def _sum_over_keys(*args: Any) -> _Real:
    products, values, mask, x, scale, order = args
    sums = _products(_masked(products, values, mask, 0), _wide(x, x.shape[1]).transpose(2, 3))
    return in_order((sums * scale).to(x.dtype), order)


def _sum_over_queries(*args: Any) -> _Real:
    products, values, mask, x, scale, heads, order = args
    sums = _products(
        _masked(products, values, mask, 0).transpose(2, 3), _wide(x, x.shape[1]).transpose(2, 3)
    )
    sums = sums.reshape(sums.shape[0], heads, -1, *sums.shape[2:]).sum(2)
    return in_order((sums * scale).to(x.dtype), order)


def _sum_weights(products: _Real, values: _Real, mask: _Real | None, axes: list[int]) -> _Real:
    weights = _masked(products, values, mask, 0)
    return (weights.sum(axes, keepdim=True) if axes else weights.clone()).contiguous()


def _scaled_scores(query: _Real, key: _Real, mask: Any, causal: bool, scale: float) -> Any:
    products = _products(query, key)
    if causal:
        mask = products.new_ones(products.shape[2:], dtype=torch.bool).tril()
    if mask is None or mask.dtype == torch.bool:
        return products, products * scale, mask
    return products, products * scale + mask, None


def _attention(query: _Real, key: _Real, value: _Real, *rest: Any) -> list[_Real]:
    *options, names, order = rest
    return _attend(*_scaled_scores(query, key, *options), value, names, order)


def _attention_backward(query: _Real, key: _Real, value: _Real, *rest: Any) -> list[_Real]:
    given, causal, scale, result, statistics, gradient, to_bias = rest
    products, scores, mask = _scaled_scores(query, key, given, causal, scale)
    weights, slopes = _score_gradient(scores, value, result, statistics, gradient, None)
    heads = key.shape[1]
    gradients = [
        _sum_over_keys(products, slopes, mask, key, scale, order_of(query)),
        _sum_over_queries(products, slopes, mask, query, scale, heads, order_of(key)),
        _sum_over_queries(products, weights, mask, gradient, 1.0, heads, order_of(value)),
    ]
    return [*gradients, slopes.sum_to_size(given.shape).to(given.dtype)] if to_bias else gradients


# ---- The steps, which flex_attention and written-out attention become


@_operator("attention_products(Tensor a, Tensor b) -> Tensor", _products)
def _lower_products(to: Lowering, a: Tensor, b: Tensor) -> int:
    return to.builder.attention_products(a.id, b.id)


def _with_statistics(to: Lowering, scores: _Scores, value: Tensor, names: list[str]) -> list[int]:
    result, dtype = to.builder.attend(scores, value.id), DTYPES[value.dtype]
    return [result, *(to.builder.softmax_statistic(scores, name, dtype) for name in names)]


@_operator(f"attend({_SCORES}, Tensor value, str[] statistics, int[] order) -> Tensor[]", _attend)
def _lower_attend(to: Lowering, *args: Any) -> list[int]:
    *scores, value, names, _order = args
    return _with_statistics(to, _ids(*scores), value, names)


@_operator(
    "score_gradient(Tensor scores, Tensor value, Tensor result, Tensor[] statistics, "
    "Tensor gradient, Tensor? of_log_sum_exp) -> (Tensor, Tensor)",
    _score_gradient,
)
def _lower_score_gradient(to: Lowering, scores: Tensor, *args: Any) -> tuple[int, int]:
    value, result, statistics, gradient, more = args
    saved = value.id, result.id, [x.id for x in statistics]
    return to.builder.score_gradient(scores.id, saved, gradient.id, more and more.id)


@_operator(
    f"sum_over_keys({_SCORES}, Tensor x, float scale, int[] order) -> Tensor", _sum_over_keys
)
def _lower_sum_over_keys(to: Lowering, *args: Any) -> int:
    *weights, x, scale, _order = args
    return to.builder.sum_over_keys(_ids(*weights), x.id, to.builder.constant(scale))


@_operator(
    f"sum_over_queries({_SCORES}, Tensor x, float scale, SymInt heads, int[] order) -> Tensor",
    _sum_over_queries,
)
def _lower_sum_over_queries(to: Lowering, *args: Any) -> int:
    *weights, x, scale, heads, _order = args
    return to.builder.sum_over_queries(
        _ids(*weights), x.id, to.builder.constant(scale), to.size(heads)
    )


@_operator(f"sum_weights({_SCORES}, int[] axes) -> Tensor", _sum_weights)
def _lower_sum_weights(to: Lowering, *args: Any) -> int:
    *weights, axes = args
    return to.builder.sum_weights(_ids(*weights), axes)


# ---- scaled_dot_product_attention, whose two halves autograd sees whole


def _lower_scores(to: Lowering, query: Tensor, key: Tensor, *options: Any) -> _Scores:
    mask, causal, scale = options
    given = mask and unexpanded(to, mask)
    return to.builder.scaled_scores(query.id, key.id, given, to.builder.constant(scale), causal)


@_operator(f"attention({_SCALED}, str[] statistics, int[] order) -> Tensor[]", _attention)
def _lower_attention(to: Lowering, query: Tensor, key: Tensor, *rest: Any) -> list[int]:
    value, *options, names, _order = rest
    return _with_statistics(to, _lower_scores(to, query, key, *options), value, names)


@_operator(
    f"attention_backward({_SCALED}, Tensor result, Tensor[] statistics, Tensor gradient, "
    "bool to_bias) -> Tensor[]",
    _attention_backward,
)
def _lower_attention_backward(to: Lowering, query: Tensor, key: Tensor, *rest: Any) -> list[int]:
    value, given, causal, scale, result, statistics, gradient, to_bias = rest
    builder, heads = to.builder, to.shape_of(key)[1]
    products, scores, mask = _lower_scores(to, query, key, given, causal, scale)
    saved = value.id, result.id, [x.id for x in statistics]
    weights, slopes = (
        (products, x, mask) for x in builder.score_gradient(scores, saved, gradient.id, None)
    )
    gradients = [
        builder.sum_over_keys(slopes, key.id, builder.constant(scale)),
        builder.sum_over_queries(slopes, query.id, builder.constant(scale), heads),
        builder.sum_over_queries(weights, gradient.id, builder.constant(1.0), heads),
    ]
    if not to_bias:
        return gradients
    shape = [1] * (query.rank - given.rank) + to.shape_of(given)
    sums = builder.sum_weights(slopes, [axis for axis, size in enumerate(shape) if size == 1])
    return [*gradients, to.reshape_like(sums, given.fake)]


# ---- What tracing learns of the results


def _describe_products(a: _Real, b: _Real) -> _Real:
    return a.new_empty((*a.shape[:3], b.shape[2]), dtype=working_type(a.dtype))


def _describe_attention(by_query: _Real, value: _Real, *rest: Any) -> list[_Real]:
    *_, names, order = rest
    rows, wide = by_query.shape[:3], working_type(value.dtype)
    result = _empty(value, (*rows, value.shape[3]), order)
    return [result, *(value.new_empty((*rows, 1), dtype=wide) for _ in names)]


def _describe_score_gradient(_scores: _Real, value: _Real, result: _Real, *_: Any) -> Any:
    return _describe_products(result, value), _describe_products(result, value)


def _describe_sum_over_keys(products: _Real, *rest: Any) -> _Real:
    *_, x, _scale, order = rest
    return _empty(x, (*products.shape[:3], x.shape[3]), order)


def _describe_sum_over_queries(products: _Real, *rest: Any) -> _Real:
    *_, x, _scale, heads, order = rest
    return _empty(x, (products.shape[0], heads, products.shape[3], x.shape[3]), order)


def _describe_sum_weights(products: _Real, _values: _Real, _mask: Any, axes: list[int]) -> _Real:
    return products.new_empty([1 if at in axes else n for at, n in enumerate(products.shape)])


def _describe_attention_backward(*args: Any) -> list[_Real]:
    mask, to_bias = args[3], args[-1]
    gradients = [_empty(x, x.shape, order_of(x)) for x in args[:3]]
    return [*gradients, mask.new_empty(mask.shape)] if to_bias else gradients


_DESCRIPTIONS: dict[str, Callable[..., Any]] = {
    "attention_products": _describe_products,
    "attend": lambda products, _values, _mask, *rest: _describe_attention(products, *rest),
    "score_gradient": _describe_score_gradient,
    "sum_over_keys": _describe_sum_over_keys,
    "sum_over_queries": _describe_sum_over_queries,
    "sum_weights": _describe_sum_weights,
    "attention": lambda query, _key, *rest: _describe_attention(query, *rest),
    "attention_backward": _describe_attention_backward,
}
for _name, _describe in _DESCRIPTIONS.items():
    torch.library.register_fake(f"kiln_prims::{_name}", _describe, lib=_library)
