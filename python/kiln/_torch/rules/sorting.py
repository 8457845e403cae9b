"""Rules for sorting, and for what is found by sorting or by binary search.

Where elements tie, eager's choice of indices follows from its algorithm. A node whose indices are
used has a rule only where that algorithm is known to be stable.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch

from kiln._language.dialects.torch_sorting import LONGEST_UNSTABLE_ROW
from kiln._torch.fx.inspection import fake_of, named_arguments
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import Number, Size, Tensor
from kiln._torch.rules.table import Lowering, axis_of, require, rule


def argument(node: torch.fx.Node, name: str, default: object) -> object:
    return next((x for each, x in named_arguments(node) if each.name == name), default)


def gives_only_values(node: torch.fx.Node) -> bool:
    return all(
        user.target is operator.getitem and (user.args[1] == 0 or not user.users)
        for user in node.users
    )


def _has_certain_order(node: torch.fx.Node) -> bool:
    x, dim = fake_of(node.args[0]), argument(node, "dim", -1)
    if argument(node, "stable", False) or gives_only_values(node) or x.dim() == 0:
        return True
    length = hint_of(x.shape[dim]) if isinstance(dim, int) and not x.is_cpu else None
    return length is not None and length > LONGEST_UNSTABLE_ROW


def _sorted(
    to: Lowering, x: Tensor, dim: object, descending: bool, stable: bool, count: Size | None = None
) -> tuple[int, int]:
    source = x.id if x.rank else to.reshape(x.id, [1])
    return to.builder.sort(source, axis_of(x, dim), descending, stable, count)


@rule("sort.default sort.stable", applies=_has_certain_order)
def _sort(
    to: Lowering, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[int]:
    length = x.fake.shape[dim] if x.rank and isinstance(dim, int) else 0
    if not stable and not x.fake.is_cpu and (hint_of(length) or 0) > LONGEST_UNSTABLE_ROW:
        assume_at_most(to, LONGEST_UNSTABLE_ROW + 1, to.symbols.size(length))
        stable = True
    both = _sorted(to, x, dim, descending, bool(stable))
    return [part if x.rank else to.reshape(part, []) for part in both]


def assume_at_most(to: Lowering, low: Size, high: Size) -> None:
    pair = [to.builder.cast(size, "index") for size in (low, high)]
    to.assume(to.builder.compute("less_equal", pair), "sizes in a certain order")


def _assume_equal(to: Lowering, shape: Sequence[Size], other: Sequence[Size]) -> None:
    """As far as the shorter goes."""
    for sizes in zip(shape, other, strict=False):
        pair = [to.builder.cast(size, "index") for size in sizes]
        to.assume(to.builder.compute("equal", pair), "shapes that match")


@rule("kthvalue.default", applies=gives_only_values)
def _kth_value(to: Lowering, x: Tensor, k: int | Number, dim: int, _keep: bool) -> list[int]:
    require(x.rank > 0 and isinstance(k, int), "a tensor of rank 0, or a changing k")
    assert isinstance(k, int)
    axis = axis_of(x, dim)
    assume_at_most(to, 1, k)
    assume_at_most(to, k, to.shape_of(x)[axis])
    found = to.reshape(_at_rank(to, x.id, axis, k - 1), to.shape)
    return [found, to.builder.filled("unused", to.shape, "int64", to.builder.constant(0))]


def _at_rank(to: Lowering, source: int, axis: int, rank: Size) -> int:
    ranks = to.builder.filled("rank", [1], "int64", to.builder.cast(rank, "int64"))
    return to.builder.at_ranks(source, axis, ranks)


def _lower_median(skips_nan: bool, to: Lowering, source: int, axis: int) -> list[int]:
    """With its index, which for a NaN is the first one's. Both keep the axis."""
    builder = to.builder
    assume_at_most(to, 1, length := builder.shape(source)[axis])
    rows, order = builder.sort(source, axis, False, False, None)
    nans = builder.reduce("sum", to.cast(to.apply("isnan", source), torch.int64), [axis], True)
    numbers = to.apply("subtract", builder.cast(length, "int64"), nans)
    one, two = (to.scalar(number, torch.int64) for number in (1, 2))
    rank = to.apply("floor_divide", to.apply("subtract", numbers, one), two)
    if skips_nan:
        return [builder.take_along_axis(part, rank, axis) for part in (rows, order)]
    has_nan = to.apply("less_equal", one, nans)
    last = builder.compute("sub", [builder.cast(size, "index") for size in (length, 1)])
    found = _at_rank(
        to, source, axis, builder.compute("floor_div", [last, builder.cast(2, "index")])
    )
    if to.dtype.is_floating_point:
        found = builder.where(has_nan, to.scalar(math.nan, to.dtype), found)
    return [found, builder.take_along_axis(order, builder.where(has_nan, numbers, rank), axis)]


def _median_of_all(skips_nan: bool, to: Lowering, x: Tensor) -> int:
    flat = to.reshape(x.id, [to.symbols.size(x.fake.numel())])
    return to.reshape(_lower_median(skips_nan, to, flat, 0)[0], [])


def _median_along(skips_nan: bool, to: Lowering, x: Tensor, dim: int, _keep: bool) -> list[int]:
    source = x.id if x.rank else to.reshape(x.id, [1])
    found = _lower_median(skips_nan, to, source, axis_of(x, dim))
    return [to.reshape(part, to.shape) for part in found]


def _has_certain_median(node: torch.fx.Node) -> bool:
    """On a CPU, eager breaks ties by position."""
    return fake_of(node.args[0]).is_cpu or gives_only_values(node)


rule("median.default")(functools.partial(_median_of_all, False))
rule("nanmedian.default")(functools.partial(_median_of_all, True))
rule("median.dim", applies=_has_certain_median)(functools.partial(_median_along, False))
rule("nanmedian.dim", applies=gives_only_values)(functools.partial(_median_along, True))


@rule("searchsorted.Tensor searchsorted.Scalar")
def _search_sorted(
    to: Lowering,
    points: Tensor,
    x: Tensor | float,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: object,
) -> int:
    require(side is None or side == "right" or (side == "left" and not right), "such a side")
    require(points.rank == 1 or points.rank == len(to.shape) > 0, "shapes that do not match")
    if to.dtype == torch.int32:
        assume_at_most(to, to.shape_of(points)[-1], 2**31 - 2)
    _assume_equal(to, to.shape_of(points)[:-1], to.shape)
    if isinstance(x, Tensor):
        dtype = torch.result_type(points.fake, x.fake)
        sought = to.tensor(x, dtype)
    else:
        require(isinstance(x, int | float), "a number that changes from call to call")
        dtype = torch.result_type(points.fake, x)
        sought = to.cast(to.scalar(x, dtype), dtype)
    among = to.tensor(points, dtype)
    if sorter is not None:
        # On a GPU, eager raises on the host for a bad index.
        is_usual = sorter.dtype == torch.int64 and sorter.rank == points.rank
        require(is_usual and to.first.is_cpu, "such a sorter")
        _assume_equal(to, to.shape_of(points), to.shape_of(sorter))
        among = to.builder.select_along(among, points.rank - 1, sorter.id)
    return to.builder.search_sorted(among, sought, right or side == "right", False)


@rule("bucketize.Tensor bucketize.Scalar")
def _bucketize(
    to: Lowering, x: Tensor | float, points: Tensor, *, right: bool = False, **_: object
) -> int:
    require(points.rank == 1, "boundaries that are no vector")
    return _search_sorted(to, points, x, right=right)


@rule("isin.Tensor_Tensor")
def _is_in(
    to: Lowering, x: Tensor, tests: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> int:
    require(not assume_unique, "an assumption that may be false")
    require(x.dtype == tests.dtype, "two types")
    found = to.builder.is_in(x.id, to.reshape(tests.id, [to.symbols.size(tests.fake.numel())]))
    return to.apply("logical_not", found) if invert else found
