"""Attention, with a function of each score and a mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kiln._errors import KilnTypeError, KilnValueError
from kiln._language.core import values
from kiln._language.core.trace import current
from kiln._language.core.values import builder, wrap
from kiln._language.ops import notation

_Function = Callable[..., Any]


def _tabulated(name: str, function: _Function, shape: Any, *scores: int) -> int:
    """The tensor of the user's function at each score, as broadcasting leaves it."""
    if not callable(function):
        raise KilnTypeError(f"attention: {name} must be a function or None, not {function!r}")
    parameters = f"{'s, ' * len(scores)}b, h, i, j"
    if not notation.takes(function, len(scores) + len(shape)):
        raise KilnTypeError(f"attention: {name} must be a function of ({parameters})")

    def body(*indices: Any) -> Any:
        with current().user_code():
            return function(*map(notation.element, scores), *indices)

    return notation.at_all_indices("attention", shape, body)._id


def attention(
    q: Any, k: Any, v: Any, score: _Function | None = None, mask: _Function | None = None
) -> Any:
    """softmax(score(q @ k.T / sqrt(size))) @ v, over the keys that `mask` leaves in.

    The operands are [batch, heads, length, size], and consecutive heads of `q` may share one of `k`
    and `v`. `score(s, b, h, i, j)` changes the score of query i for key j, and `mask(b, h, i, j)`
    says whether that key counts. A query with no key gives zeros.
    """
    trace = current()
    with trace.user_code(False):
        query, key, value = operands = values.promoted("attention", [q, k, v])
        if any(x.ndim != 4 for x in operands) or trace.open_indices:
            raise KilnValueError(
                "attention: expected tensors of [batch, heads, length, size], outside compute and "
                f"reduce, not shapes {query.shape}, {key.shape} and {value.shape}"
            )
        # Its kernels are made for one size of heads.
        size, _ = (values.integer("attention", x.shape[3], "a size") for x in (query, value))
        scale = values.scalar("attention", max(size, 1) ** -0.5)
        products, scores, _ = builder().scaled_scores(query._id, key._id, None, scale, False)
        shape = wrap(products).shape
        if score is not None:
            scores = _tabulated("score", score, shape, scores)
        kept = None if mask is None else _tabulated("mask", mask, shape)
        result = wrap(builder().attend((products, scores, kept), value._id))
        return trace.dialects.among([q, k, v]).claim(result)
