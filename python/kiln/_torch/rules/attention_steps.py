"""The rules for the operators of attention_operators.py."""

from __future__ import annotations

import kiln._torch.rules.attention_operators  # noqa: F401
from kiln._torch.fx.values import DTYPES, Number, Tensor
from kiln._torch.rules.table import Lowering, rule
from kiln._torch.rules.windows import declining

_Scores = tuple[int, int, int | None]


def _id(x: Tensor | None) -> int | None:
    return None if x is None else x.id


def unexpanded(to: Lowering, x: Tensor | None) -> int | None:
    """A bias that is the same for all heads would otherwise be read for each."""
    if x is None:
        return None
    tensor = x.id
    for axis, stride in enumerate(x.fake.stride()):
        if type(stride) is int and stride == 0:
            tensor = to.builder.read_run(tensor, (axis, 0, 1, 1))
    return tensor


def _attended(to: Lowering, scores: _Scores, value: Tensor, statistics: list[str]) -> list[int]:
    result, dtype = to.builder.attend(scores, value.id), DTYPES[value.dtype]
    return [result, *(to.builder.softmax_statistic(scores, name, dtype) for name in statistics)]


@rule("kiln_prims::attention_products.default")
@declining()
def _products(to: Lowering, a: Tensor, b: Tensor) -> int:
    return to.builder.attention_products(a.id, b.id)


@rule("kiln_prims::attend.default")
@declining()
def _attend(
    to: Lowering,
    products: Tensor,
    values: Tensor,
    mask: Tensor | None,
    value: Tensor,
    statistics: list[str],
    _order: object,
) -> list[int]:
    return _attended(to, (products.id, values.id, _id(mask)), value, statistics)


@rule("kiln_prims::score_gradient.default")
@declining()
def _score_gradient(
    to: Lowering,
    scores: Tensor,
    value: Tensor,
    result: Tensor,
    statistics: list[Tensor],
    gradient: Tensor,
    of_log_sum_exp: Tensor | None,
) -> tuple[int, int]:
    saved = value.id, result.id, [x.id for x in statistics]
    return to.builder.score_gradient(scores.id, saved, gradient.id, _id(of_log_sum_exp))


@rule("kiln_prims::sum_over_keys.default")
@declining()
def _sum_over_keys(
    to: Lowering,
    products: Tensor,
    values: Tensor,
    mask: Tensor | None,
    x: Tensor,
    scale: float,
    _order: object,
) -> int:
    weights = products.id, values.id, _id(mask)
    return to.builder.sum_over_keys(weights, x.id, to.builder.constant(scale))


@rule("kiln_prims::sum_over_queries.default")
@declining()
def _sum_over_queries(
    to: Lowering,
    products: Tensor,
    values: Tensor,
    mask: Tensor | None,
    x: Tensor,
    scale: float,
    heads: int | Number,
    _order: object,
) -> int:
    weights = products.id, values.id, _id(mask)
    return to.builder.sum_over_queries(weights, x.id, to.builder.constant(scale), to.size(heads))


@rule("kiln_prims::sum_weights.default")
@declining()
def _sum_weights(
    to: Lowering, products: Tensor, values: Tensor, mask: Tensor | None, axes: list[int]
) -> int:
    return to.builder.sum_weights((products.id, values.id, _id(mask)), axes)


@rule("kiln_prims::attention.default")
@declining()
def _attention(
    to: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    statistics: list[str],
    _order: object,
) -> list[int]:
    factor = to.builder.constant(scale)
    scores = to.builder.scaled_scores(query.id, key.id, unexpanded(to, mask), factor, causal)
    return _attended(to, scores, value, statistics)


@rule("kiln_prims::attention_backward.default")
@declining()
def _attention_backward(
    to: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given: Tensor | None,
    causal: bool,
    scale: float,
    result: Tensor,
    statistics: list[Tensor],
    gradient: Tensor,
    to_bias: bool,
) -> list[int]:
    builder, heads = to.builder, to.shape_of(key)[1]
    factor, saved = builder.constant(scale), (value.id, result.id, [x.id for x in statistics])
    bias = unexpanded(to, given)
    products, scores, mask = builder.scaled_scores(query.id, key.id, bias, factor, causal)
    weights, slopes = (
        (products, x, mask) for x in builder.score_gradient(scores, saved, gradient.id, None)
    )
    gradients = [
        builder.sum_over_keys(slopes, key.id, factor),
        builder.sum_over_queries(slopes, query.id, factor, heads),
        builder.sum_over_queries(weights, gradient.id, builder.constant(1.0), heads),
    ]
    if given is None or not to_bias:
        return gradients
    shape = [*[1] * (query.rank - given.rank), *to.shape_of(given)]
    sums = builder.sum_weights(slopes, [axis for axis, size in enumerate(shape) if size == 1])
    return [*gradients, to.reshape_like(sums, given.fake)]
