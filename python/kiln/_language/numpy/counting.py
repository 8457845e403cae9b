"""NumPy's functions that count values in bins."""

from __future__ import annotations

from typing import Any

from kiln._errors import KilnTypeError, KilnValueError
from kiln._language.core import values
from kiln._language.core.values import tensor
from kiln._language.dtypes import float64, uint64
from kiln._language.numpy.functions import Table
from kiln._language.ops import checks, creation, indexing, reductions, sorting, views
from kiln._language.ops import elementwise as each

FUNCTIONS = Table()


def _tally(bins: Any, count: Any, terms: Any) -> Any:
    """The sum of the terms in each bin. Bins out of range count as the last."""
    totals = creation.zeros(count, float64 if terms.dtype.kind == "f" else int)
    last = each.astype(tensor("bincount", count - 1), uint64)
    places = each.minimum(each.astype(bins, uint64), last)
    indexing.apply_at("add", totals, places, each.astype(terms, totals.dtype))
    return totals


def _even_bins(a: Any, edges: Any, count: int) -> Any:
    """A division finds the bin or its neighbour, which is quicker than a search."""
    first, last = (each.astype(edges[end], float64) for end in (0, -1))
    scaled = (each.astype(a, float64) - first) * (count / (last - first))
    guess = each.astype(each.where(scaled > 0, each.minimum(scaled, count - 1), 0), int)
    return guess - (a < edges[guess]) + (a >= edges[1:][guess])


@FUNCTIONS.implements("bincount")
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x = tensor("bincount", x)
    if minlength <= 0:
        raise KilnTypeError(
            "bincount: its size depends on the data; give minlength=, above the greatest value"
        )
    weights = None if weights is None else tensor("bincount", weights, float64)
    if x.ndim != 1 or x.dtype.kind == "f" or (weights is not None and weights.ndim != 1):
        raise KilnValueError(f"bincount: expected vectors of integers and weights, not {x!r}")
    if weights is not None:
        views.require_equal(x.shape[0], weights.shape[0], "bincount: each value needs one weight")
    message = "bincount: a value is negative, or not below minlength=, which gives the size"
    # Without values, NumPy gives integers whatever the weights are.
    if weights is not None and not (isinstance(x.shape[0], int) and x.shape[0] == 0):
        checks.require((x >= 0) & (x < minlength), "value", message)
        return _tally(x, minlength, weights)
    # A spare bin counts the values that do not fit, which saves a pass over them.
    counts = _tally(x, minlength + 1, creation.ones_like(x, int))
    checks.require(counts[-1] == 0, "value", message)
    return counts[:-1].copy()


def _even_edges(a: Any, count: int, limits: Any) -> Any:
    if count < 1:
        raise KilnValueError(f"histogram: {count} bins are too few")
    dtype = a.dtype if a.dtype.kind == "f" else float64
    if limits is None and a.shape[0] != 0:
        ends = reductions.min(a), reductions.max(a)
        first, last = (each.astype(end, dtype) for end in ends)
    else:
        ends = (0, 1) if limits is None else tuple(limits)
        if len(ends) != 2 or not all(map(values.is_weak, ends)):
            raise KilnTypeError("histogram: range= must be two Python numbers")
        first, last = (tensor("histogram", end, float64) for end in ends)
    margin = each.astype(first == last, first.dtype) * 0.5
    first, last = first - margin, last + margin
    steps = creation.arange(count + 1)
    spaced = each.astype(steps, first.dtype) * ((last - first) / count) + first
    edges = each.astype(each.where(steps == count, last, spaced), dtype)
    message = f"histogram: the range is not finite, or has no room for {count} bins"
    checks.require((edges[:-1] < edges[1:]) & each.isfinite(edges[1:]), "value", message)
    return edges


@FUNCTIONS.implements("histogram")
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a = tensor("histogram", a)
    weights = None if weights is None else tensor("histogram", weights)
    if a.dtype.kind == "b" or (a.dtype.kind == "f" and a.dtype.itemsize == 2):
        raise KilnTypeError(f"histogram: {a.dtype} is not supported; convert it with astype")
    if isinstance(bins, str):
        raise KilnTypeError("histogram: bins= takes a count or the edges")
    if weights is not None and weights.dtype.kind != "f":
        raise KilnTypeError("histogram: weights= takes floats; convert them with astype")
    if weights is not None and weights.shape != a.shape:
        raise KilnValueError(f"histogram: weights of shape {weights.shape} do not fit {a.shape}")
    a = views.reshape(a, -1)
    if values.is_weak(bins):
        edges = _even_edges(a, values.integer("histogram", bins, "the count of bins"), range)
        found = _even_bins(a, edges, edges.shape[0] - 1)
    else:
        edges = tensor("histogram", bins)
        if edges.ndim != 1 or edges.shape[0] < 2:
            raise KilnValueError(f"histogram: the edges have shape {edges.shape}")
        checks.require(edges[:-1] <= edges[1:], "value", "histogram: the edges must rise")
        if weights is not None:  # NumPy subtracts running sums here, which one NaN spoils
            message = "histogram: with given edges, the weights must be finite"
            checks.require(each.isfinite(weights), "value", message)
        found = sorting.search("histogram", edges[1:-1], a, right=True)
    # The last bin includes its upper edge.
    inside = (a >= edges[0]) & (a <= edges[-1])
    terms = inside if weights is None else each.where(inside, views.reshape(weights, -1), 0)
    totals = _tally(found, edges.shape[0] - 1, terms)
    if weights is not None:
        totals = each.astype(totals, weights.dtype)
    if density:
        totals = totals / each.astype(edges[1:] - edges[:-1], float64) / reductions.sum(totals)
    return totals, edges
