"""Rules for writes at indices that tensors hold.

Each writes into a copy of its first argument, or in its in-place form into that argument. A write
is repeatable where eager's is.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import DTYPES, HALVES, Number, Operand, Tensor, is_empty
from kiln._torch.rules.table import Lowering, axis_of, require, rule
from kiln._torch.rules.windows import declining

_COMBINERS = {"sum": "sum", "mean": "sum", "prod": "product", "amax": "max", "amin": "min"}
_OLD_COMBINERS = {"add": "sum", "multiply": "product"}


@dataclasses.dataclass(frozen=True)
class Places:
    """Elements of a tensor, as NumPy's integer arrays would select them."""

    axes: list[int]
    indices: list[int]
    position: int = 0
    wraps: bool = False  # negative indices count from the end

    def write(
        self, to: Lowering, target: int, value: Operand, combiner: str, *, repeatable: bool = False
    ) -> int:
        builder = to.builder
        view = builder.whole(target)
        if not builder.shape(target):
            view = builder.reshaped(view, [1])
        repeatable = repeatable or torch.are_deterministic_algorithms_enabled()
        builder.scatter(target, view, dataclasses.astuple(self), value, combiner, repeatable)
        return target


def _writes(names: str) -> Callable[[Callable[..., int]], None]:
    """For a function that takes the tensor to write into, before the operation's own arguments."""

    def register(write: Callable[..., int]) -> None:
        @rule(names)
        def into_a_copy(to: Lowering, x: Tensor, *args: Any, **kwargs: Any) -> int:
            return write(to, to.builder.astype(x.id, DTYPES[x.dtype]), x, *args, **kwargs)

        @rule(names.replace(".", "_."))
        def in_place(to: Lowering, x: Tensor, *args: Any, **kwargs: Any) -> int:
            require(x.base is None and not x.computed, "a write into a view")
            return write(to, x.id, x, *args, **kwargs)

    return register


def _rows(x: Tensor, dim: int, index: Tensor, *, wraps: bool = False) -> Places:
    # Whether eager checks an index that selects nothing depends on the device.
    require(not is_empty(x.fake), "an empty target")
    return Places([axis_of(x, dim)], [index.id], axis_of(x, dim), wraps)


def _as_rows(to: Lowering, x: Tensor, dim: int, index: Tensor, source: Tensor) -> int:
    """With the shape that `_rows` selects."""
    shape, axis = to.shape_of(x) or [1], axis_of(x, dim)
    return to.reshape(source.id, [*shape[:axis], *to.shape_of(index), *shape[axis + 1 :]])


def along_axis(to: Lowering, index: int, along: int) -> Places:
    """The places of `index` among the first axes, but for what it holds `along` one of them."""
    shape = to.builder.shape(index) or [1]
    indices = [
        to.reshape(index, shape)
        if axis == along
        else to.reshape(to.builder.iota(size), [size, *[1] * (len(shape) - axis - 1)])
        for axis, size in enumerate(shape)
    ]
    return Places(list(range(len(shape))), indices)


def _elements(to: Lowering, x: Tensor, dim: int, index: Tensor) -> Places:
    require(max(index.rank, 1) == max(x.rank, 1), "an index of another rank")
    return along_axis(to, index.id, axis_of(x, dim))


def _as_elements(to: Lowering, x: Tensor, index: Tensor, source: object) -> Operand:
    if not isinstance(source, Tensor):
        return to.scalar(source, x.dtype)
    part = source.id
    for axis, count in enumerate(to.shape_of(index)[: source.rank]):
        part = to.builder.read_run(part, (axis, 0, 1, count))
    return part


def _require_narrow_sums(to: Lowering, combiner: str) -> None:
    is_wider = to.first.is_cpu and to.dtype in HALVES and combiner in ("sum", "product")
    require(not is_wider, "a 16-bit sum that eager may keep in float32")


def _reduce(
    to: Lowering, target: int, places: Places, source: Operand, name: str, include_self: bool
) -> int:
    combiner, dtype = _COMBINERS[name], to.dtype
    _require_narrow_sums(to, combiner)
    require(dtype != torch.bool and (name != "mean" or dtype.is_floating_point), "integers")
    require(to.first.is_cpu or not torch.are_deterministic_algorithms_enabled(), "determinism")
    if not include_self:
        limits = (-math.inf, math.inf) if dtype.is_floating_point else _limits(dtype)
        neutral = {"sum": 0, "product": 1, "max": limits[0], "min": limits[1]}[combiner]
        places.write(to, target, to.scalar(neutral, dtype), "replace")
    places.write(to, target, source, combiner)
    if name != "mean":
        return target
    counts = to.builder.filled(name, to.shape, DTYPES[dtype], to.scalar(include_self, dtype))
    places.write(to, counts, to.scalar(1, dtype), "sum")
    return to.apply("divide", target, to.apply("maximum", counts, to.scalar(1, dtype)))


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _spread_over_mask(to: Lowering, values: int, mask: Tensor, axis: int) -> int:
    """Gives each true element of the mask the next of the values along `axis`."""
    builder, shape, one = to.builder, list(to.builder.shape(values)), to.scalar(1, torch.int64)
    if shape[axis] == 1:
        return to.reshape(values, [*shape[:axis], *[1] * mask.rank, *shape[axis + 1 :]])
    # On a GPU, eager's error for a wrong count leaves the device usable, and a check's would not.
    require(to.first.is_cpu, "a count that only the host can check")
    flat = to.reshape(to.cast(mask.id, torch.int64), [to.symbols.size(mask.fake.numel())])
    counts, given = builder.scan("sum", flat, 0), builder.cast(shape[axis], "int64")
    matches = to.apply("equal", builder.read_run(counts, (0, -1, 1, 1)), given)
    builder.check(matches, "runtime", "shape mismatch: the mask needs one value for each true")
    places = to.apply("minimum", to.apply("maximum", counts, one), given)
    places = to.reshape(to.apply("subtract", places, one), to.shape_of(mask))
    return builder.index_select(values, axis, places)


@declining()
def _put_through_mask(
    to: Lowering, x: Tensor, mask: Tensor, axis: int, values: Tensor, accumulate: bool
) -> int:
    builder, shape, end = to.builder, to.shape_of(x), axis + mask.rank
    require(end <= x.rank and values.rank <= x.rank - mask.rank + 1, "operands of a higher rank")
    for pair in zip(shape[axis:end], to.shape_of(mask), strict=True):
        to.assume(builder.compute("equal", pair), "a mask of the shape that it indexes")
    terms, trailing = to.tensor(values, x.dtype), x.rank - end
    if values.rank > trailing:
        is_known = hint_of(values.fake.numel()) and hint_of(mask.fake.numel())
        require(bool(is_known), "a size that is 0 or depends on data")
        selected = [*shape[:axis], to.shape_of(values)[-1 - trailing], *shape[end:]]
        terms = builder.filled("index_put", selected, DTYPES[x.dtype], terms)
        terms = _spread_over_mask(to, terms, mask, axis)
    terms = builder.filled("index_put", shape, DTYPES[x.dtype], terms)
    chosen = to.reshape(mask.id, [*to.shape_of(mask), *[1] * trailing])
    return builder.where(chosen, to.apply("add", x.id, terms) if accumulate else terms, x.id)


@_writes("index_put.default _unsafe_index_put.default")
def _index_put(
    to: Lowering,
    target: int,
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool,
) -> int:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, first = list(given), next(iter(given.values()))
    if len(given) == 1 and first.dtype == torch.bool:
        if values.rank > 0 or accumulate:
            # Unless it fills them with one number, eager touches only the chosen elements.
            require(target != x.id, "a mask, in place")
            require(values.dtype == x.dtype and first.rank > 0, "operands that eager refuses")
        filled = _put_through_mask(to, x, first, axes[0], values, accumulate)
        if target != x.id:
            return filled
        to.builder.write(target, to.builder.whole(target), filled)
        return target
    require(all(index.dtype.is_signed for index in given.values()), "a mask as an index")
    require(not is_empty(x.fake), "an empty target")
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    ids = [index.id for index in given.values()]
    places = Places(axes, ids, axes[0] if adjacent else 0, wraps=True)
    combiner = "sum" if accumulate else "replace"
    return places.write(to, target, to.tensor(values, x.dtype), combiner, repeatable=accumulate)


@_writes("index_add.default")
def _index_add(
    to: Lowering,
    target: int,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: object = 1,
) -> int:
    _require_narrow_sums(to, "sum")
    terms = _as_rows(to, x, dim, index, source)
    if isinstance(alpha, Number) or alpha != 1:
        require(x.dtype not in (*HALVES, torch.bool), "a factor that eager rounds its own way")
        terms = to.apply("multiply", terms, to.scalar(alpha, x.dtype))
    return _rows(x, dim, index).write(to, target, terms, "sum")


@_writes("index_copy.default")
def _index_copy(
    to: Lowering, target: int, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> int:
    return _rows(x, dim, index).write(to, target, _as_rows(to, x, dim, index, source), "replace")


@_writes("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(
    to: Lowering, target: int, x: Tensor, dim: int, index: Tensor, value: object
) -> int:
    # Eager takes a tensor's number out, and refuses one that overflows.
    require(not isinstance(value, Tensor) or value.dtype == x.dtype, "a value of another type")
    return _rows(x, dim, index, wraps=True).write(to, target, to.operand(value, x.dtype), "replace")


@_writes("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(
    to: Lowering, target: int, x: Tensor, dim: int, index: Tensor, source: object, reduce: str = ""
) -> int:
    combiner = _OLD_COMBINERS.get(reduce, "replace")
    _require_narrow_sums(to, combiner)
    values = _as_elements(to, x, index, source)
    return _elements(to, x, dim, index).write(to, target, values, combiner)


@_writes("scatter_add.default")
def _scatter_add(
    to: Lowering, target: int, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> int:
    _require_narrow_sums(to, "sum")
    values = _as_elements(to, x, index, source)
    return _elements(to, x, dim, index).write(to, target, values, "sum")


@rule("scatter_reduce.two")
def _scatter_reduce(
    to: Lowering,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    name: str,
    include_self: bool = True,
) -> int:
    places, values = _elements(to, x, dim, index), _as_elements(to, x, index, source)
    return _reduce(to, to.cast(x.id, x.dtype), places, values, name, include_self)


@rule("index_reduce.default")
def _index_reduce(
    to: Lowering,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    name: str,
    include_self: bool = True,
) -> int:
    places, values = _rows(x, dim, index), _as_rows(to, x, dim, index, source)
    return _reduce(to, to.cast(x.id, x.dtype), places, values, name, include_self)


@rule("put.default")
def _put(to: Lowering, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> int:
    require(not torch.are_deterministic_algorithms_enabled(), "determinism")
    flat = to.reshape(x.id, [to.symbols.size(x.fake.numel())])
    places = Places([0], [index.id], wraps=True)
    values = to.reshape(source.id, to.shape_of(index))
    return to.reshape(places.write(to, flat, values, "sum" if accumulate else "replace"), to.shape)


@rule("masked_scatter.default")
def _masked_scatter(to: Lowering, x: Tensor, mask: Tensor, source: Tensor) -> int:
    require(not is_empty(source.fake), "an empty source")
    builder, zero = to.builder, to.scalar(0, torch.int64)
    chosen = builder.filled("masked_scatter", to.shape, "bool", mask.id)
    flat = to.reshape(to.cast(chosen, torch.int64), [to.symbols.size(to.first.numel())])
    counts = to.reshape(builder.scan("sum", flat, 0), to.shape)
    places = to.apply("maximum", to.apply("subtract", counts, to.scalar(1, torch.int64)), zero)
    values = to.reshape(source.id, [to.symbols.size(source.fake.numel())])
    return builder.where(chosen, builder.index_select(values, 0, places), x.id)


@rule("embedding_dense_backward.default")
def _embedding_gradient(
    to: Lowering, gradient: Tensor, indices: Tensor, _count: object, padding: object, scales: bool
) -> int:
    require(not scales, "scale_grad_by_freq")
    builder, zero = to.builder, to.scalar(0, to.dtype)
    terms = gradient.id
    if isinstance(padding, Number) or padding != -1:
        wide = to.tensor(indices, torch.int64)
        counts = to.apply("not_equal", wide, to.scalar(padding, torch.int64))
        terms = builder.where(to.reshape(counts, [*to.shape_of(indices), 1]), terms, zero)
    table = builder.filled("embedding", to.shape, DTYPES[to.dtype], zero)
    return Places([0], [indices.id]).write(to, table, terms, "sum", repeatable=True)
