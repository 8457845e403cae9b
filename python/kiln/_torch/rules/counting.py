"""Rules for histograms, the places of nonzero elements, and reductions of segments.

They serve the CPU only. On a GPU, ATen has kernels for these that a scatter would not match.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from kiln._torch.fx.inspection import fake_of
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import DTYPES, Size, Tensor, is_empty
from kiln._torch.rules.scatters import Places, along_axis
from kiln._torch.rules.table import Lowering, require, rule

_WIDE_FLOATS = (torch.float32, torch.float64)
# Segments of narrower rows fill no vector, and ATen runs through them faster. That matters from the
# size at which its call no longer takes most of the time.
_NARROWEST_ROW = 4
_FEW_ELEMENTS = 1 << 14
# Kiln's combiner for each of ATen's reductions, and the value that changes nothing.
_FOLDS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("product", 1.0),
    "max": ("max", -math.inf),
    "min": ("min", math.inf),
}


def _is_known_on_cpu(node: Node) -> bool:
    """An operand whose size depends on data may turn out to be empty."""
    x = fake_of(node.args[0])
    return x.is_cpu and hint_of(x.numel()) is not None


def _index(to: Lowering, size: Size) -> int:
    return to.builder.astype(to.builder.cast(size, "int64"), "int64")


def _flat(to: Lowering, x: Tensor) -> int:
    return to.reshape(x.id, [to.symbols.size(x.fake.numel())])


def _histogram_range(to: Lowering, values: int, low: float, high: float) -> list[int]:
    """Equal bounds stand for the extremes of the values. If those are equal, they move apart."""
    builder, dtype = to.builder, to.dtype
    if low < high:
        return [to.cast(to.scalar(end, dtype), dtype) for end in (low, high)]
    extremes = [builder.reduce(name, values, [0], False) for name in ("min", "max")]
    are_equal, ends = to.apply("equal", *extremes), []
    for end, sign, outer in zip(extremes, (-1, 1), ("minimum", "maximum"), strict=True):
        builder.check(to.apply("isfinite", end), "runtime", "torch.histc: the range is not finite")
        beside = to.apply("nextafter", end, to.scalar(sign * torch.finfo(dtype).max, dtype))
        moved = to.apply(outer, to.apply("add", end, to.scalar(sign, dtype)), beside)
        ends.append(builder.where(are_equal, moved, end))
    return ends


@rule("histc.default", applies=_is_known_on_cpu)
def _histogram(to: Lowering, x: Tensor, _bins: object, low: float, high: float) -> int:
    are_plain = all(isinstance(end, int | float) and math.isfinite(end) for end in (low, high))
    require(x.dtype in _WIDE_FLOATS and are_plain and low <= high, "its type or its range")
    builder, (count,) = to.builder, to.shape
    counts = builder.filled("histc", [count], "int64", to.scalar(0, torch.int64))
    if is_empty(x.fake):
        require(low < high or abs(low) < 2**52, "an empty range")
        return counts
    values = _flat(to, x)
    first, last = _histogram_range(to, values, low, high)
    width, bins = to.apply("subtract", last, first), to.cast(_index(to, count), to.dtype)
    # Eager takes these steps, and its rounding decides the bin of a value next to an edge.
    place = to.apply(
        "divide", to.apply("multiply", to.apply("subtract", values, first), bins), width
    )
    place = to.apply("maximum", to.cast(place, torch.int64), to.scalar(0, torch.int64))
    place = to.apply("minimum", place, _index(to, builder.compute("sub", [count, 1])))
    sides = to.apply("less_equal", first, values), to.apply("less_equal", values, last)
    # Where the width overflows, eager's edges are NaN.
    inside = to.apply("logical_and", to.apply("logical_and", *sides), to.apply("isfinite", width))
    return Places([0], [place]).write(to, counts, to.cast(inside, torch.int64), "sum")


@rule("nonzero_static.default", applies=_is_known_on_cpu)
def _first_nonzero(to: Lowering, x: Tensor, *, size: object, fill_value: object = -1) -> int:
    builder, count, fill = to.builder, to.shape[0], to.scalar(fill_value, torch.int64)
    if is_empty(x.fake):
        return to.cast(fill, torch.int64)
    chosen, one = to.cast(_flat(to, x), torch.bool), to.scalar(1, torch.int64)
    ranks = to.apply("subtract", builder.scan("sum", to.cast(chosen, torch.int64), 0), one)
    # A spare slot at the end takes the elements that are not wanted.
    spare = _index(to, count)
    slots = builder.where(chosen, to.apply("minimum", ranks, spare), spare)
    absent = to.scalar(-1, torch.int64)
    found = builder.filled("nonzero", [builder.compute("add", [count, 1])], "int64", absent)
    Places([0], [slots]).write(to, found, builder.iota(builder.shape(chosen)[0]), "replace")
    rest = to.reshape(builder.read_run(found, (0, 0, 1, count)), [count, 1])
    exists, columns = to.apply("not_equal", rest, absent), []
    for extent in to.shape_of(x)[:0:-1]:
        columns.append(to.apply("remainder", rest, _index(to, extent)))
        rest = to.apply("floor_divide", rest, _index(to, extent))
    return builder.where(exists, builder.concat([rest, *columns[::-1]], 1), fill)


def _segment_bounds(
    to: Lowering, bounds: Tensor, total: Size, *, are_lengths: bool, unsafe: bool
) -> int:
    """Along the last axis: where each segment starts, and where the last one ends."""
    builder, axis, offsets = to.builder, bounds.rank - 1, to.tensor(bounds, torch.int64)
    if not are_lengths:
        return offsets
    before, none = [*[0] * axis, 1], [0] * bounds.rank
    ends = builder.scan("sum", offsets, axis)
    if not unsafe:
        covers = to.apply("equal", builder.read_run(ends, (axis, -1, 1, 1)), _index(to, total))
        builder.check(covers, "runtime", "segment_reduce(): the lengths must add up to the axis")
    return builder.pad(ends, before, none, "constant", to.scalar(0, torch.int64))


def _segment_numbers(to: Lowering, offsets: int, total: Size) -> int:
    """For each of `total` elements, how many of the offsets lie at or before it."""
    builder, zero = to.builder, to.scalar(0, torch.int64)
    *leading, _ = builder.shape(offsets)
    axis = len(leading)
    marks = builder.filled(
        "segments", [*leading, builder.compute("add", [total, 1])], "int64", zero
    )
    places = to.apply("minimum", to.apply("maximum", offsets, zero), _index(to, total))
    along_axis(to, places, axis).write(to, marks, to.scalar(1, torch.int64), "sum")
    return builder.scan("sum", builder.read_run(marks, (axis, 0, 1, total)), axis)


def _has_segments(node: Node) -> bool:
    """Eager checks the lengths even for an empty result."""
    return _is_known_on_cpu(node) and bool(hint_of(fake_of(node).numel()))


@rule("segment_reduce.default", applies=_has_segments)
def _reduce_segments(
    to: Lowering,
    x: Tensor,
    name: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: object = None,
) -> int:
    given = [each for each in (lengths, offsets) if each is not None]
    require(len(given) == 1 and indices is None and name in _FOLDS, "its arguments")
    (bounds,) = given
    require(x.dtype in _WIDE_FLOATS and bounds.dtype in (torch.int32, torch.int64), "its types")
    require(0 <= axis == bounds.rank - 1 < x.rank and not is_empty(x.fake), "its axis")
    width, size = (hint_of(n) or 0 for n in (math.prod(x.fake.shape[axis + 1 :]), x.fake.numel()))
    require(width >= _NARROWEST_ROW or size < _FEW_ELEMENTS, "many narrow rows")
    builder, shape, count = to.builder, to.shape_of(x), to.shape[axis]
    for pair in zip(shape[:axis], to.shape, strict=False):
        to.assume(builder.compute("equal", pair), "a row of segments for each row of data")
    zero, one, total = to.scalar(0, torch.int64), to.scalar(1, torch.int64), shape[axis]
    edges = _segment_bounds(to, bounds, total, are_lengths=bounds is lengths, unsafe=unsafe)
    starts, ends = (builder.read_run(edges, (axis, first, 1, count)) for first in (0, 1))
    sides = to.apply("less_equal", zero, starts), to.apply("less_equal", ends, _index(to, total))
    fits = to.apply("logical_and", to.apply("logical_and", *sides), to.apply("less", starts, ends))
    fits = to.apply("logical_or", fits, to.apply("equal", starts, ends))
    builder.check(fits, "runtime", "segment_reduce(): a segment is negative or outside the data")

    def spread(each: int) -> int:
        return to.reshape(each, [*builder.shape(each), *[1] * (x.rank - bounds.rank)])

    (combiner, neutral), dtype = _FOLDS[name], to.dtype
    numbers = to.apply("subtract", _segment_numbers(to, edges, total), one)
    last = _index(to, builder.compute("sub", [count, 1]))
    nearest = to.apply("minimum", to.apply("maximum", numbers, zero), last)
    counts = spread(to.apply("equal", numbers, nearest))
    terms = builder.where(counts, x.id, to.scalar(neutral, dtype))
    start = to.scalar(neutral if initial is None else initial, dtype)
    result = builder.filled("segment_reduce", to.shape, DTYPES[dtype], start)
    along_axis(to, nearest, axis).write(to, result, terms, combiner)
    if name != "mean":
        return result
    sizes = to.apply("subtract", ends, starts)
    # Without an initial value, the mean of nothing is 0 / 0.
    divisors = sizes if initial is None else to.apply("maximum", sizes, one)
    return to.apply("divide", result, spread(to.cast(divisors, dtype)))
