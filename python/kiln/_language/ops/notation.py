"""Index notation.

An index is the tensor of all its values, along an axis of its own, so a body that is written for
one element computes them all by broadcasting. Each new index takes an axis in front of those open.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from kiln._errors import KilnTypeError, KilnValueError
from kiln._language.core import values
from kiln._language.core.scalars import wrap_size
from kiln._language.core.storage import Scope
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import current, operation_with_body
from kiln._language.core.values import ShapeLike, builder, wrap
from kiln._language.ops import reductions, views

_ELEMENT = Scope(mask=None)
_REDUCTIONS = (
    *("sum", "prod", "min", "max", "mean", "var", "std"),
    *("any", "all", "argmin", "argmax", "logsumexp"),
)


def takes(body: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with so many arguments, as far as its signature tells."""
    try:
        inspect.signature(body).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-in functions have no signature.
    return True


def element(table: int) -> Tensor:
    """A tensor with an axis for each open index, as the element that those select."""
    return wrap(table, _ELEMENT)


def at_all_indices(name: str, shape: ShapeLike, body: Callable[..., Any]) -> Tensor:
    """The body with an axis for each of its indices and then for each that is already open.

    An axis that it does not depend on has one position.
    """
    trace, extents = current(), values.sizes(name, shape)
    if not takes(body, len(extents)):
        raise KilnTypeError(
            f"{name}: the body must be a function of {len(extents)} indices, one for each size"
        )
    outer = trace.open_indices
    trace.open_indices = inner = outer + len(extents)
    try:
        lines = [wrap(builder().iota(extent)) for extent in extents]
        placed = [line[(..., *[None] * (inner - axis - 1))] for axis, line in enumerate(lines)]
        value = body(*(element(index._id) for index in placed))
    finally:
        trace.open_indices = outer
    is_element = isinstance(value, Tensor) and value._scope == _ELEMENT
    table = wrap(value._id) if is_element else values.tensor(name, value)
    if table.ndim > (inner if is_element else 0):
        raise KilnValueError(f"{name}: the body must give one element, not shape {table.shape}")
    placed_table: Tensor = table[(*[None] * (inner - table.ndim), ...)]
    return placed_table


def _tabulate(name: str, shape: ShapeLike, body: Callable[..., Any]) -> tuple[Tensor, int]:
    """The body at all its indices, then at those already open; and the count of its own."""
    table, extents = at_all_indices(name, shape, body), values.sizes(name, shape)
    sizes = [wrap_size(current(), extent) for extent in extents]
    return views.broadcast_to(table, (*sizes, *table.shape[len(extents) :])), len(extents)


@operation_with_body
def compute(shape: ShapeLike, body: Callable[..., Any], /) -> Any:
    """The tensor whose element at (i, j, ...) is `body(i, j, ...)`. Indices are int64."""
    table, rank = _tabulate("compute", shape, body)
    if any(size != 1 for size in table._sizes[rank:]):
        raise _ELEMENT.refusal("compute")
    return wrap(table[(..., *[0] * (table.ndim - rank))]._id)


@operation_with_body
def reduce(reduction: str, extent: ShapeLike, body: Callable[..., Any], /) -> Any:
    """The "sum", "max" or other reduction of `body(k)` over k in range(extent).

    With a tuple of extents the body takes an index for each.
    """
    if reduction not in _REDUCTIONS:
        raise KilnValueError(f"reduce: {reduction!r} is not one of {', '.join(_REDUCTIONS)}")
    table, rank = _tabulate("reduce", extent, body)
    result = getattr(reductions, reduction)(table, tuple(range(rank)))
    if all(size == 1 for size in result._sizes):
        return wrap(views.reshape(result, ())._id)
    return wrap(result._id, _ELEMENT)
