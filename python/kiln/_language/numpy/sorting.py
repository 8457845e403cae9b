"""NumPy's functions that sort, and those that need the elements in order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from kiln._errors import KilnIndexError, KilnTypeError, KilnValueError
from kiln._language.core import layouts, values
from kiln._language.core.trace import current
from kiln._language.core.values import builder, tensor, wrap
from kiln._language.dtypes import int64
from kiln._language.numpy.functions import Table, as_array, at_least, scalar_or_array
from kiln._language.ops import arrange, checks, creation, indexing, reductions, sorting, views
from kiln._language.ops import elementwise as each

FUNCTIONS = Table()

# What each method makes of a quantile's place between two elements.
_PLACES: dict[str, Callable[[Any], Any]] = {
    "higher": lambda place: each.astype(each.ceil(place), int),
    "linear": lambda place: place,
    "lower": lambda place: each.astype(each.floor(place), int),
    "midpoint": lambda place: 0.5 * (each.floor(place) + each.ceil(place)),
    "nearest": lambda place: each.astype(each.round(place), int),
}


def _refuse_fields(name: str, order: object) -> None:
    if order is not None:
        raise KilnValueError(f"{name}: order= needs an array with fields")


def _is_stable(name: str, kind: object, order: object, stable: object) -> bool:
    _refuse_fields(name, order)
    if kind is None:
        return bool(stable) or current().library == "cupy"
    if stable is not None:
        raise KilnValueError(f"{name}: give kind= or stable=, not both")
    if kind not in ("quicksort", "heapsort", "mergesort", "stable"):
        raise KilnValueError(f"{name}: there is no kind {kind!r}")
    return kind in ("mergesort", "stable")


def _ordered_copy(a: Any, axis: Any, stable: bool) -> Any:
    result = sorting.sort(a, axis, stable=stable)
    return layouts.ordered(result, "C") if current().library == "cupy" else result


@FUNCTIONS.implements("sort")
def _sort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Any:
    return _ordered_copy(a, axis, _is_stable("sort", kind, order, stable))


@FUNCTIONS.implements("argsort")
def _argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Any:
    found, positions = sorting.in_order("argsort", at_least(1, a), axis, False, True)
    if not _is_stable("argsort", kind, order, stable):
        rows = views.moveaxis(found, axis or 0, 0)
        earlier, later = rows[:-1], rows[1:]
        message = "argsort: NumPy leaves the order of equal elements open; pass stable=True"
        checks.require((earlier != later) & ~each.isnan(earlier), "value", message)
    return positions


def _partition(*_: Any, **__: Any) -> Any:
    raise KilnTypeError(
        "partition: the order on each side is NumPy's own; use kiln.top_k, sort or argsort"
    )


FUNCTIONS |= {"partition": _partition, "argpartition": _partition}


def sort_in_place(a: Any, axis: Any = -1, *args: Any, **options: Any) -> None:
    indexing.assign(a, _sort(a, values.axis("sort", axis, a.ndim), *args, **options))


def _statistic(
    name: str,
    of_rows: Callable[[Any], Any],
    a: Any,
    axis: Any,
    out: object,
    overwrite_input: bool,
    keepdims: bool,
) -> Any:
    """`of_rows` gets `a` with the given axes as one, which comes first."""
    if out is not None:
        raise KilnTypeError("pass the output by keyword, as out=...")
    if overwrite_input:
        raise KilnTypeError(f"{name}: overwrite_input= leaves an open order in the array; omit it")
    a = tensor(name, a)
    axes = values.axes(name, axis, a.ndim)
    if len(axes) == 1:
        rows = views.moveaxis(a, axes[0], 0)
    else:
        kept = [k for k in range(a.ndim) if k not in axes]
        shape = [*(a.shape[k] for k in kept), math.prod(a.shape[k] for k in axes)]
        joined = views.reshape(views.permute_dims(a, [*kept, *sorted(axes)]), shape)
        rows = views.moveaxis(joined, -1, 0)
    result = of_rows(rows)
    if keepdims:
        return result[(..., *(None if k in axes else slice(None) for k in range(a.ndim)))]
    return scalar_or_array(result)


def _or_nan(result: Any, rows: Any) -> Any:
    if rows.dtype.kind != "f":
        return result
    return each.where(reductions.any(each.isnan(rows), 0), math.nan, result)


def _halfway(pair: Any, count: Any) -> Any:
    """Of an odd count the two are one element, whose double may overflow."""
    return each.where(count % 2 == 1, pair[0], reductions.mean(pair, 0))


def _middle(rows: Any) -> Any:
    size = rows.shape[0]
    if size == 0:
        return reductions.mean(rows, 0)
    pair = sorting.at_ranks(rows, (creation.arange(2) + (size - 1)) // 2)
    return _or_nan(_halfway(pair, size), rows)


def _middle_of_numbers(rows: Any) -> Any:
    if rows.dtype.kind != "f" or rows.shape[0] == 0:
        return _middle(rows)
    count = reductions.sum(~each.isnan(rows), 0)
    ranks = arrange.stack([(count - 1) // 2, count // 2])
    pair = arrange.take_along_axis(sorting.sort(rows, 0, stable=False), ranks, 0)
    if rows.ndim == 1:
        return _halfway(pair, count)
    # For several short rows NumPy always adds the pair, in its own type, where it may overflow.
    return each.where(rows.shape[0] < 600, (pair[0] + pair[1]) / 2, _halfway(pair, count))


def _median(
    name: str,
    middle: Callable[[Any], Any],
    a: Any,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    return _statistic(name, middle, a, axis, out, overwrite_input, keepdims)


def _between(rows: Any, place: Any, is_weak: bool) -> Any:
    """Interpolates from the nearer element, as NumPy does. A weak place has no say in the type."""
    last, below = rows.shape[0] - 1, each.floor(place)
    ranks = each.astype(below, int)[..., None] + creation.arange(2)
    low, high = views.moveaxis(sorting.at_ranks(rows, each.minimum(ranks, last)), place.ndim, 0)
    share = (place - below)[(..., *[None] * (rows.ndim - 1))]
    steps = [share, 1 - share]
    if is_weak and rows.dtype.kind == "f":
        steps = [each.astype(step, rows.dtype) for step in steps]
    return each.where(share >= 0.5, high - (high - low) * steps[1], low + (high - low) * steps[0])


def _quantile(
    name: str,
    a: Any,
    q: Any,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    if method not in _PLACES:
        raise KilnValueError(f"{name}: the methods are {', '.join(_PLACES)}, not {method!r}")
    share = tensor(name, q) / 100 if name == "percentile" else tensor(name, q)
    if share.ndim > 2:
        raise KilnValueError(f"{name}: q has shape {share.shape}, but at most two axes are allowed")
    whole = 100 if name == "percentile" else 1
    checks.require((share >= 0) & (share <= 1), "value", f"{name}: q must lie in [0, {whole}]")

    def of_rows(rows: Any) -> Any:
        if rows.shape[0] == 0:
            raise KilnIndexError(f"{name}: any rank is out of range for an empty axis")
        place = _PLACES[method]((rows.shape[0] - 1) * share)
        if place.dtype.kind == "f":
            result = _between(rows, place, values.is_weak(q))
        else:
            result = sorting.at_ranks(rows, each.astype(place, int))
        return layouts.row_major(_or_nan(result, rows))

    return _statistic(name, of_rows, a, axis, out, overwrite_input, keepdims)


@FUNCTIONS.implements("isin")
def _isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    given = tensor("isin", element), views.reshape(test_elements, -1)
    sought, among = values.promoted("isin", given)
    # No type holds both a uint64 and a signed integer, which can be equal only below 2^63.
    is_mixed = sought.dtype.kind == "f" and all(x.dtype.kind != "f" for x in given)
    if is_mixed:
        sought, among = (each.astype(x, int64) for x in given)
    found: Any = wrap(builder().is_in(sought._id, among._id))
    found = found & (sought >= 0) if is_mixed else found
    return as_array(layouts.ordered(~found if invert else found, "C"))


FUNCTIONS |= {
    "median": functools.partial(_median, "median", _middle),
    "nanmedian": functools.partial(_median, "nanmedian", _middle_of_numbers),
    "percentile": functools.partial(_quantile, "percentile"),
    "quantile": functools.partial(_quantile, "quantile"),
}
