"""Rules that make tensors, and that choose where each element comes from."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from kiln._torch.fx.values import Number, Size, Tensor, is_empty
from kiln._torch.rules.table import Lowering, axes_of, axis_of, require, rule
from kiln._torch.rules.views import broadcast, slice_start


def _filled(to: Lowering, value: object, **options: object) -> int:
    require(not options.get("pin_memory"), "pinned memory")
    return to.cast(to.operand(value, to.dtype), to.dtype)


def _constant(value: int, to: Lowering, *_: object, **options: object) -> int:
    return _filled(to, value, **options)


rule("zeros.default zeros_like new_zeros zero")(functools.partial(_constant, 0))
rule("ones.default ones_like new_ones")(functools.partial(_constant, 1))


@rule("empty.memory_format empty_like empty_permuted empty_strided new_empty new_empty_strided")
def _empty(to: Lowering, *_: object, **options: object) -> int:
    if not torch.are_deterministic_algorithms_enabled():
        return _filled(to, 0, **options)
    # In this mode, eager fills new memory.
    if to.dtype.is_floating_point:
        return _filled(to, math.nan, **options)
    return _filled(to, to.dtype == torch.bool or torch.iinfo(to.dtype).max, **options)


@rule("full.default full_like new_full fill scalar_tensor")
def _full(to: Lowering, *arguments: object, **options: object) -> int:
    return _filled(to, arguments[-1], **options)


def _progression(to: Lowering, start: object, step: object) -> int:
    # Whole numbers that a float64 would hold exactly need not pass through one, which is slow.
    is_whole = step == 1 and type(start) is int and abs(start) < 2**32
    dtype = torch.float64 if to.dtype.is_floating_point and not is_whole else torch.int64
    steps = to.cast(to.builder.iota(to.shape[0]), dtype)
    scaled = to.apply("multiply", steps, to.scalar(step, dtype))
    return to.apply("add", scaled, to.scalar(start, dtype))


@rule("arange.default arange.start arange.start_step")
def _arange(to: Lowering, *bounds: object, **options: object) -> int:
    require(not options.get("pin_memory"), "pinned memory")
    start = bounds[0] if len(bounds) > 1 else 0
    return _progression(to, start, bounds[2] if len(bounds) > 2 else 1)


@rule("prims::iota")
def _iota(to: Lowering, _count: object, *, start: object, step: object, **_: object) -> int:
    return _progression(to, start, step)


@rule("cat.default")
def _concatenate(to: Lowering, parts: Sequence[Tensor], dim: int) -> int:
    # An empty vector may stand among tensors of any rank.
    parts = [part for part in parts if not is_empty(part.fake)]
    require(all(part.rank == to.first.dim() for part in parts), "tensors of several ranks")
    converted = [to.tensor(part, to.dtype) for part in parts]
    return to.builder.concat(converted, axis_of(parts[0], dim))


@rule("constant_pad_nd")
def _pad(to: Lowering, x: Tensor, widths: Sequence[int | Number], value: object) -> int:
    sizes = [to.size(width) for width in widths] + [0] * (2 * x.rank - len(widths))
    before, after = sizes[0::2][::-1], sizes[1::2][::-1]
    return to.builder.pad(x.id, before, after, "constant", to.scalar(value, x.dtype))


@rule("flip prims::rev")
def _flip(to: Lowering, x: Tensor, dims: Sequence[int]) -> int:
    flipped = x.id
    for axis in axes_of(x, dims) if dims else ():
        flipped = to.builder.read_run(flipped, (axis, -1, -1, to.shape[axis]))
    return flipped


@rule("roll")
def _roll(to: Lowering, x: Tensor, shifts: Sequence[int | Number], dims: Sequence[int] = ()) -> int:
    if not dims or x.rank == 0:
        flat = to.reshape(x.id, to.symbols.sizes([to.first.numel()]))
        return to.reshape(to.builder.roll(flat, to.size(shifts[0]), 0), to.shape)
    rolled = x.id
    for shift, dim in zip(shifts, dims, strict=True):
        rolled = to.builder.roll(rolled, to.size(shift), axis_of(x, dim))
    return rolled


@rule("repeat")
def _repeat(to: Lowering, x: Tensor, counts: Sequence[int | Number]) -> int:
    require(len(counts) <= 8, "more than 8 axes")
    shape: list[Size] = [*[1] * (len(counts) - x.rank), *to.shape_of(x)]
    single = [size for extent in shape for size in (1, extent)]
    tiled = [size for pair in zip(map(to.size, counts), shape, strict=True) for size in pair]
    return to.reshape(broadcast(to, to.reshape(x.id, single), tiled), to.shape)


@rule("slice_scatter")
def _slice_scatter(
    to: Lowering,
    x: Tensor,
    part: Tensor,
    dim: int,
    start: int | Number | None,
    _end: object,
    step: int | Number,
) -> int:
    require(isinstance(step, int), "a step that changes from call to call")
    if is_empty(part.fake):
        return x.id
    axis = axis_of(x, dim)
    count = to.shape_of(part)[axis]
    run = axis, slice_start(to, start), 1 if count == 1 else to.size(step), count
    return to.builder.replace_run(x.id, run, part.id)


@rule("select_scatter")
def _select_scatter(to: Lowering, x: Tensor, part: Tensor, dim: int, index: int | Number) -> int:
    axis = axis_of(x, dim)
    shape = to.shape_of(part)
    thin = to.reshape(part.id, [*shape[:axis], 1, *shape[axis:]])
    return to.builder.replace_run(x.id, (axis, to.size(index), 1, 1), thin)


@rule("diagonal_scatter")
def _diagonal_scatter(
    to: Lowering, x: Tensor, part: Tensor, offset: int, first: int, second: int
) -> int:
    builder, pair = to.builder, (axis_of(x, first), axis_of(x, second))
    is_fixed = isinstance(offset, int) and all(isinstance(to.shape[axis], int) for axis in pair)
    require(is_fixed or offset == 0, "a symbolic offset or size")
    copy = builder.astype(x.id, builder.dtype(x.id))
    view = builder.whole(copy)
    if offset != 0:
        view = builder.sliced(view, pair[offset > 0], abs(offset), None, 1)
    view = builder.permuted(view, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    builder.write(copy, builder.diagonal(view), to.tensor(part, x.dtype))
    return copy


@rule("index.Tensor _unsafe_index.Tensor")
def _index(to: Lowering, x: Tensor, indices: Sequence[Tensor | None]) -> int:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype.is_signed for index in given.values()), "a mask as an index")
    axes = list(given)
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    ids = [index.id for index in given.values()]
    return to.builder.gather(x.id, axes, ids, axes[0] if adjacent else 0)


@rule("take.default")
def _take(to: Lowering, x: Tensor, indices: Tensor) -> int:
    flat = to.reshape(x.id, [to.symbols.size(x.fake.numel())])
    return to.builder.gather(flat, [0], [indices.id], 0)


@rule("embedding")
def _embedding(to: Lowering, table: Tensor, indices: Tensor, *_: object) -> int:
    return to.builder.index_select(table.id, 0, indices.id)


def _with_an_axis(to: Lowering, x: Tensor) -> int:
    return x.id if x.rank > 0 else to.reshape(x.id, [1])


@rule("index_select.default")
def _index_select(to: Lowering, x: Tensor, dim: int, indices: Tensor) -> int:
    source, chosen = _with_an_axis(to, x), _with_an_axis(to, indices)
    return to.reshape(to.builder.index_select(source, axis_of(x, dim), chosen), to.shape)


@rule("gather.default")
def _gather(to: Lowering, x: Tensor, dim: int, indices: Tensor, **_: object) -> int:
    along = axis_of(x, dim)
    source = _with_an_axis(to, x)
    for axis, count in enumerate(to.shape):
        if axis != along:
            source = to.builder.read_run(source, (axis, 0, 1, count))
    return to.reshape(to.builder.select_along(source, along, _with_an_axis(to, indices)), to.shape)


@rule("copy_.default")
def _assign(to: Lowering, target: Tensor, source: object, _non_blocking: bool) -> int:
    """The only write that is left in a graph: the new contents of an input, at the end."""
    require(target.base is None and isinstance(source, Tensor), "a write into a view")
    to.builder.write(target.id, to.builder.whole(target.id), to.operand(source, target.dtype))
    return target.id
