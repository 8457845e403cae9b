"""NumPy's numerical recipes, which are short formulas over its other functions."""

from __future__ import annotations

import math
from typing import Any

from kiln._errors import KilnTypeError, KilnValueError
from kiln._language.core import layouts, values
from kiln._language.core.values import tensor
from kiln._language.dtypes import finfo, float64, int64
from kiln._language.numpy.functions import Table, as_truth, at_least, scalar_or_array
from kiln._language.ops import (
    arrange,
    checks,
    conversions,
    creation,
    indexing,
    products,
    reductions,
    sorting,
    views,
)
from kiln._language.ops import elementwise as each

FUNCTIONS = Table()

# A running sum in any order may fall by a last place where its terms are tiny, and is still
# searched. So sorted floats may dip by this many eps; more would let real disorder pass.
_DIP = 3


def _vector(name: str, x: Any) -> Any:
    x = tensor(name, x)
    if x.ndim != 1:
        raise KilnValueError(f"{name}: expected one axis, not shape {x.shape}")
    return x


def _part(x: Any, axis: int, start: int | None, stop: int | None = None) -> Any:
    return x[views.along(axis, slice(start, stop))]


@FUNCTIONS.implements("lib.stride_tricks.sliding_window_view")
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    name = "sliding_window_view"
    lengths, view = values.sizes(name, window_shape), tensor(name, x)._as_view
    axes = range(x.ndim) if axis is None else values.listed(axis)
    if len(lengths) != len(axes):
        raise KilnValueError(f"{name}: {len(lengths)} lengths for {len(axes)} axes")
    for place, length in zip(axes, lengths, strict=True):
        view = values.builder().windowed(view, values.axis(name, place, x.ndim), length)
    return x._viewed(view, read_only=True)


def _overhanging(end: Any, v: Any, widths: tuple[Any, Any]) -> Any:
    """The correlation for the windows that reach beyond an end of the array."""
    padded, marks = (arrange.pad(x, widths) for x in (end, creation.ones(end.shape, bool)))
    windows, inside = (_windows(x, v.shape[0]) for x in (padded, marks))
    # The padding must not meet an infinity or a NaN of v.
    return products.vecdot(windows, each.where(inside, v, 0) if v.dtype.kind == "f" else v)


@FUNCTIONS.implements("correlate")
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _vector("correlate", a), _vector("correlate", v)
    if a.shape[0] < v.shape[0]:
        return _correlate(v, a, mode)[::-1]
    length = v.shape[0]
    widths = {"valid": (0, 0), "same": (length // 2, (length - 1) // 2), "full": [length - 1] * 2}
    if mode not in widths:
        raise KilnValueError(f"the mode is 'valid', 'same' or 'full', not {mode!r}")
    if length == 0:
        raise KilnValueError("a convolution or correlation needs at least one element")
    # The ends are apart, so that the windows in between need no test of their bounds.
    (before, after), middle = widths[mode], products.matmul(_windows(a, length), v)
    if not before:
        return middle
    end = before + middle.shape[0]
    result = creation.empty((end + after,), middle.dtype)
    result[:before] = _overhanging(a[: length - 1], v, (before, 0))
    result[before:end] = middle
    if after:
        result[end:] = _overhanging(a[a.shape[0] - length + 1 :], v, (0, after))
    return result


@FUNCTIONS.implements("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = (_vector("convolve", at_least(1, x)) for x in (a, v))
    if a.shape[0] < v.shape[0]:
        a, v = v, a
    return _correlate(a, v[::-1], mode)


def _weighted(f: Any, axis: int, weights: Any, start: int, count: int) -> Any:
    """The sum of three slices of f that begin at neighbouring places, each with its weight."""
    a, b, c = (w * _part(f, axis, k, k + count) for k, w in enumerate(weights, start))
    return a + b + c


def _end_weights(near: Any, far: Any) -> Any:
    """Of the slope of a parabola at the first of three points, given the steps between them."""
    both = near + far
    return -(near + both) / (near * both), both / (near * far), -near / (far * both)


def _slopes(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """`spacing` is one step, or the coordinates."""
    size, rises = f.shape[axis], _part(f, axis, 2) - _part(f, axis, 0, -2)
    if _is_number(spacing):
        inner, opening, closing = rises / (2.0 * spacing), [spacing] * 2, [spacing] * 2
    else:
        points = _vector("gradient", spacing)
        message = f"gradient: {points.shape[0]!r} coordinates for {size!r} samples"
        views.require_equal(points.shape[0], size, message)
        steps = arrange.diff(points * 1.0)[(..., *[None] * (f.ndim - 1 - axis))]
        left, right = steps[:-1], steps[1:]
        both = left + right
        weights = -right / (left * both), (right - left) / (left * right), left / (right * both)
        # With even steps the middle sample takes no part, even if it is infinite.
        is_even = reductions.all(steps == steps[:1])
        inner = each.where(is_even, rises / both, _weighted(f, axis, weights, 0, size - 2))
        opening, closing = [steps[:1], steps[1:2]], [steps[-1:], steps[-2:-1]]
    if edge_order == 1:
        first = (_part(f, axis, 1, 2) - _part(f, axis, 0, 1)) / opening[0]
        last = (_part(f, axis, -1) - _part(f, axis, -2, -1)) / closing[0]
    else:
        first = _weighted(f, axis, _end_weights(*opening), 0, 1)
        last = _weighted(f, axis, [-w for w in _end_weights(*closing)[::-1]], size - 3, 1)
    return layouts.like(each.astype(arrange.concat([first, inner, last], axis), f.dtype), f)


def _is_number(value: Any) -> bool:
    return values.is_weak(value) or tensor("gradient", value).ndim == 0


@FUNCTIONS.implements("gradient")
def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = tensor("gradient", f)
    f, axes = f if f.dtype.kind == "f" else f * 1.0, values.axes("gradient", axis, f.ndim)
    steps = list(spacings or [1.0])
    if len(steps) == 1 and _is_number(steps[0]):
        steps *= len(axes)
    if len(steps) != len(axes):
        raise KilnTypeError(f"gradient: {len(steps)} spacings for {len(axes)} axes")
    if edge_order not in (1, 2):
        raise KilnValueError(f"gradient: edge_order is 1 or 2, not {edge_order!r}")
    results = []
    for place, step in zip(axes, steps, strict=True):
        if f.shape[place] <= edge_order:
            raise KilnValueError(
                f"gradient: axis {place} of shape {f.shape} is shorter than {edge_order + 1}"
            )
        results.append(_slopes(f, place, step, edge_order))
    return results[0] if len(results) == 1 else tuple(results)


@FUNCTIONS.implements("unwrap")
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    axis = values.axis("unwrap", axis, p.ndim)
    if creation.result_type(p, period).kind != "f":
        raise KilnTypeError(f"unwrap: integers need a float as their period, not {period!r}")
    jumps, half = arrange.diff(p, axis=axis), period / 2
    least = (jumps + half) % period - half
    least = each.where((least == -half) & (jumps > 0), half, least)
    turns = each.where(abs(jumps) < (half if discont is None else discont), 0, least - jumps)
    return arrange.concat([_part(p, axis, 0, 1), _part(p, axis, 1) + turns.cumsum(axis)], axis)


@FUNCTIONS.implements("trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = tensor("trapezoid", y)
    own = values.axis("trapezoid", axis, y.ndim)
    if x is not None and (x := tensor("trapezoid", x)).ndim == 1:
        dx = arrange.diff(x)[(..., *[None] * (y.ndim - 1 - own))]
    elif x is not None:
        dx = arrange.diff(x, axis=axis)
    return reductions.sum((_part(y, own, 1) + _part(y, own, 0, -1)) * dx / 2.0, axis)


@FUNCTIONS.implements("cross")
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (views.moveaxis(x, axis, -1) for x in values.promoted("cross", [a, b]))
    for x in (a, b):
        views.require_equal(x.shape[-1], 3, f"cross: vectors have 3 elements, not {x.shape[-1]!r}")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return views.moveaxis(layouts.ordered(arrange.stack(parts, -1), "C"), -1, axis)


def _rises(points: Any) -> Any:
    """For each point but the last, whether the next is no lower."""
    earlier, later = points[:-1], points[1:]
    if points.dtype.kind != "f" or points.dtype.itemsize == 2:
        return later >= earlier
    return (later >= earlier) | (earlier - later < abs(earlier) * (_DIP * finfo(points.dtype).eps))


@FUNCTIONS.implements("searchsorted")
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise KilnValueError(f"searchsorted: the side is 'left' or 'right', not {side!r}")
    a = _vector("searchsorted", a)
    checks.require(_rises(a) | each.isnan(a[1:]), "value", "searchsorted: the array is not sorted")
    return _search(a, v, side)


def _search(a: Any, v: Any, side: str) -> Any:
    return scalar_or_array(sorting.search("searchsorted", a, v, right=side == "right"))


@FUNCTIONS.implements("interp")
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    checks.require(_rises(_vector("interp", xp)), "value", "interp: the points xp must rise")
    x, xp, fp = (tensor("interp", part, float64) for part in (x, xp, fp))
    size = xp.shape[0]
    if size == 0 or _vector("interp", fp).shape[0] != size:
        raise KilnValueError(f"interp: shapes {xp.shape} and {fp.shape} must be equal, not empty")
    low = each.maximum(_search(xp, x, "right") - 1, 0)
    high = each.minimum(low + 1, size - 1)
    slope = (fp[high] - fp[low]) / (xp[high] - xp[low])
    line = slope * (x - xp[low]) + fp[low]
    # Beside an infinite sample, only the line from the other end has a value, or neither.
    line = each.where(each.isnan(line), slope * (x - xp[high]) + fp[high], line)
    line = each.where(each.isnan(line) & (fp[low] == fp[high]) & ~each.isnan(x), fp[low], line)
    result = each.where((x == xp[low]) | (size == 1), fp[low], line)
    result = each.where(x < xp[0], fp[0] if left is None else left, result)
    return layouts.ordered(each.where(x > xp[-1], fp[-1] if right is None else right, result), "C")


@FUNCTIONS.implements("rot90")
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    pair = values.axes("rot90", axes, m.ndim)
    if len(pair) != 2:
        raise KilnValueError(f"rot90: a rotation needs two axes, not {axes!r}")
    m = m[...]
    for _ in range(values.integer("rot90", k, "the count") % 4):
        m = views.moveaxis(views.flip(m, pair[1]), pair, pair[::-1])
    return m


@FUNCTIONS.implements("fill_diagonal")
def _fill_diagonal(a: Any, val: Any) -> None:
    indexing.require_traced("fill_diagonal", a)
    if tensor("fill_diagonal", a).ndim != 2:
        raise KilnValueError(f"fill_diagonal: expected two axes, not shape {a.shape}")
    diagonal = a._viewed(values.builder().diagonal(a._as_view))
    if values.is_weak(val):
        diagonal[...] = val
    elif (flat := views.reshape(val, -1)).size:  # repeated or cut to the length
        diagonal[...] = flat[creation.arange(diagonal.size) % flat.size]


@FUNCTIONS.implements("unravel_index")
def _unravel_index(indices: Any, shape: Any) -> Any:
    conversions.require_castable("unravel_index", indices, int64, "same_kind")
    sizes = values.listed(shape)
    flat = each.astype(indices, int)
    fits = (flat >= 0) & (flat < math.prod(sizes))
    checks.require(fits, "value", "unravel_index: an index is out of range for the shape")
    return tuple(flat // math.prod(sizes[k + 1 :]) % size for k, size in enumerate(sizes))


@FUNCTIONS.implements("array_equal")
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = tensor("array_equal", a1), tensor("array_equal", a2)
    if a.shape != b.shape:
        return False
    same = (a == b) | (each.isnan(a) & each.isnan(b)) if equal_nan else a == b
    return as_truth(reductions.all(same))


@FUNCTIONS.implements("digitize")
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = _vector("digitize", bins), "left" if right else "right"
    rising = _search(bins, x, side)
    if bins.shape[0] < 2:
        return rising
    is_sorted = (_rises(bins) | each.isnan(bins[1:])).all() | _rises(bins[::-1]).all()
    checks.require(is_sorted, "value", "digitize: the bins must rise or fall")
    falling = bins.shape[0] - _search(bins[::-1], x, side)
    return each.where(bins[0] > bins[-1], falling, rising)


@FUNCTIONS.implements("kron")
def _kron(a: Any, b: Any) -> Any:
    a, b = values.promoted("kron", [a, b])
    rank = max(a.ndim, b.ndim)
    a, b = (x[(*[None] * (rank - x.ndim), ...)] for x in (a, b))
    pairs = views.expand_dims(a, range(1, 2 * rank, 2)) * views.expand_dims(
        b, range(0, 2 * rank, 2)
    )
    return views.reshape(pairs, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


def _covariances(name: str, m: Any, y: Any, rowvar: bool, lost: Any) -> Any:
    tensors = [tensor(name, x, float64) for x in (m, y) if x is not None]
    if any(x.ndim not in (1, 2) for x in tensors):
        raise KilnValueError(f"{name}: the data has one or two axes, not {tensors[-1].shape}")
    rows = arrange.concat([x[None] if x.ndim == 1 else x if rowvar else x.T for x in tensors])
    centred = rows - reductions.mean(rows, 1, keepdims=True)
    return products.matmul(centred, centred.T) / max(rows.shape[1] - lost, 0)


@FUNCTIONS.implements("cov")
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    lost = int(not bias) if ddof is None else values.count("cov", ddof, "ddof")
    return views.squeeze(_covariances("cov", m, y, rowvar, lost))


@FUNCTIONS.implements("corrcoef")
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariances = _covariances("corrcoef", x, y, rowvar, 1)
    spread = each.sqrt(covariances.diagonal())
    return scalar_or_array(views.squeeze(each.clip(covariances / spread[:, None] / spread, -1, 1)))
