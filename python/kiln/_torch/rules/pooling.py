"""Rules for pooling and its gradients. ATen pools along one axis as along two."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln import _core
from kiln._base.torch_compat import suggest_memory_format
from kiln._torch.fx.inspection import named_arguments
from kiln._torch.fx.symbols import hint_of
from kiln._torch.fx.values import Size, Tensor, UnsupportedError
from kiln._torch.rules.table import Lowering, require, rule
from kiln._torch.rules.windows import Window, declining, require_no_alert

aten = torch.ops.aten

# In a gradient's node: its indices come from the pooling itself, so each lies in its window.
OWN_INDICES = "kiln_has_own_indices"

# Where more windows hold an element, ATen finds the maxima's indices as fast as Kiln, and its
# scatter beats a search through them all.
_MAX_HOLDERS = 27
# Below this many elements, a call to ATen costs more than a slow kernel.
_FEW_ELEMENTS = 1 << 14
# With fewer windows in a line, a CPU's vectors cannot run along them.
_SHORTEST_LINE = 12

MAX_POOLS = {
    2: (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default),
    3: (aten.max_pool3d_with_indices.default, aten.max_pool3d_with_indices_backward.default),
}

# These two are like ATen's, but tell each maximum by its place in the window, in one byte. Their
# kernels serve the calls that Kiln's cannot.
_WINDOW = "int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_library = torch.library.Library("kiln_prims", "FRAGMENT")
_library.define(f"max_pool(Tensor x, {_WINDOW}) -> (Tensor, Tensor)")
_library.define(
    f"max_pool_backward(Tensor gradient, Tensor x, {_WINDOW}, Tensor offsets) -> Tensor"
)


def _window_starts(labels: torch.Tensor, window: Window, axis: int) -> torch.Tensor:
    numbers = torch.arange(labels.shape[axis], device=labels.device)
    return (numbers * window.stride[axis] - window.padding[axis]).view(-1, *[1] * (-1 - axis))


def _max_pool_in_aten(x: torch.Tensor, *parameters: Any) -> tuple[torch.Tensor, torch.Tensor]:
    window = Window(*parameters)
    values, indices = MAX_POOLS[len(window.size)][0](x, *window)
    offsets, unit = torch.zeros_like(indices), 1
    for axis in reversed(range(-len(window.size), 0)):
        distance = indices % x.shape[axis] - _window_starts(indices, window, axis)
        offsets += distance // window.dilation[axis] * unit
        indices, unit = indices // x.shape[axis], unit * window.size[axis]
    return values, offsets.to(torch.uint8)


def _max_pool_gradient_in_aten(gradient: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    window, offsets = Window(*rest[:-1]), rest[-1].long()
    indices, unit = torch.zeros_like(offsets), 1
    for axis in reversed(range(-len(window.size), 0)):
        distance = offsets % window.size[axis] * window.dilation[axis]
        index = _window_starts(offsets, window, axis) + distance
        indices += index.clamp(0, x.shape[axis] - 1) * unit
        offsets, unit = offsets // window.size[axis], unit * x.shape[axis]
    return MAX_POOLS[len(window.size)][1](gradient, x, *window, indices)


_library.impl("max_pool", _max_pool_in_aten, "CompositeImplicitAutograd")
_library.impl("max_pool_backward", _max_pool_gradient_in_aten, "CompositeImplicitAutograd")


def _for_each_rank(
    name: str, applies: Callable[[torch.fx.Node], bool] | None = None
) -> Callable[[Callable[..., Any]], None]:
    """The rule takes the number of pooled axes first."""

    def register(lower: Callable[..., Any]) -> None:
        for rank in (2, 3):
            rule(name.format(rank), applies=applies)(functools.partial(declining()(lower), rank))

    return register


def window_of(rank: int, node: torch.fx.Node) -> Window | None:
    """Of a maximum or of its gradient, unless it changes from call to call."""
    named = {each.name: value for each, value in named_arguments(node)}
    try:
        return Window.of(rank, *(named[x] for x in ("kernel_size", *Window._fields[1:])))
    except UnsupportedError:
        return None


def _is_crowded(window: Window | None) -> bool:
    """Whether the windows of a maximum overlap too much for Kiln to handle its indices."""
    return window is None or window.most_holders > _MAX_HOLDERS


def gathers_gradient(window: Window | None, x: torch.Tensor) -> bool:
    """Whether Kiln finds the gradient of a maximum of `x` as fast as ATen scatters it."""
    if window is None or _is_crowded(window):
        return False
    if not x.is_cpu or (hint_of(x.numel()) or 0) < _FEW_ELEMENTS:
        return True
    extent, stride = x.shape[-1], window.stride[-1]
    has_lines = type(extent) is int and extent % stride == 0 and extent >= _SHORTEST_LINE * stride
    return window.most_holders == 1 and (has_lines or hint_of(x.stride(-1)) != 1)


def _suits_kiln(pool: torch.fx.Node) -> bool:
    rank = 2 if pool.target is MAX_POOLS[2][0] else 3
    return all(user.args[1:] == (0,) for user in pool.users) or not _is_crowded(
        window_of(rank, pool)
    )


def _require_plain_loads(to: Lowering, gradient: Tensor) -> None:
    """For adaptive windows. A CPU gathers uneven ones more slowly than ATen scatters them."""
    x, extent, count = to.first, hint_of(to.first.shape[-1]), hint_of(gradient.fake.shape[-1])
    is_uneven = bool(extent and count and extent % count) and hint_of(x.stride(-1)) == 1
    is_small = (hint_of(x.numel()) or 0) < _FEW_ELEMENTS
    require(not (x.is_cpu and is_uneven) or is_small, "windows of several sizes")


def _has_own_indices(node: torch.fx.Node) -> bool:
    return OWN_INDICES in node.meta


def _pooling(
    to: Lowering, window: Window, shape: Sequence[Size], grid: Sequence[Size]
) -> _core.Builder.Windows:
    """Windows of which each holds an element."""
    pairs = zip(window.size, window.padding, strict=True)
    require(all(padding <= size // 2 for size, padding in pairs), "padding beyond half a window")
    for extent, dilation in zip(shape[-len(window.size) :], window.dilation, strict=True):
        to.assume(to.builder.compute("less_equal", [dilation, extent]), "an element in each window")
    return window.over(to, shape, grid)


def _maxima(to: Lowering, x: Tensor, window: Window, *, by_offset: bool) -> tuple[int, int]:
    windows = _pooling(to, window, to.shape_of(x), to.shape)
    return to.builder.max_pool(x.id, windows), to.builder.label_maxima(x.id, windows, by_offset)


def _to_maxima(to: Lowering, gradient: Tensor, labels: Tensor, window: Window) -> int:
    if window.has_atomic_gradient:
        require_no_alert(gradient)
    windows = _pooling(to, window, to.shape, to.shape_of(gradient))
    return to.builder.max_pool_gradient(gradient.id, labels.id, windows)


@_for_each_rank("max_pool{}d_with_indices.default", _suits_kiln)
def _max_pool(rank: int, to: Lowering, x: Tensor, *window: Any) -> tuple[int, int]:
    return _maxima(to, x, Window.of(rank, *window), by_offset=False)


@_for_each_rank("adaptive_max_pool{}d.default")
def _adaptive_max_pool(rank: int, to: Lowering, x: Tensor, _counts: object) -> tuple[int, int]:
    return _maxima(to, x, Window.adaptive(rank), by_offset=False)


@rule("kiln_prims::max_pool.default")
@declining()
def _max_pool_by_offset(to: Lowering, x: Tensor, *window: Any) -> tuple[int, int]:
    return _maxima(to, x, Window(*window), by_offset=True)


@_for_each_rank("max_pool{}d_with_indices_backward.default", _has_own_indices)
def _max_pool_gradient(rank: int, to: Lowering, gradient: Tensor, _x: Tensor, *rest: Any) -> int:
    return _to_maxima(to, gradient, rest[-1], Window.of(rank, *rest[:-1]))


@_for_each_rank("adaptive_max_pool{}d_backward.default", _has_own_indices)
def _adaptive_max_pool_gradient(
    rank: int, to: Lowering, gradient: Tensor, _x: Tensor, indices: Tensor
) -> int:
    _require_plain_loads(to, gradient)
    return _to_maxima(to, gradient, indices, Window.adaptive(rank))


@rule("kiln_prims::max_pool_backward.default")
@declining()
def _max_pool_gradient_by_offset(to: Lowering, gradient: Tensor, _x: Tensor, *rest: Any) -> int:
    return _to_maxima(to, gradient, rest[-1], Window(*rest[:-1]))


def _averages(
    to: Lowering, operand: Tensor, rank: int, parameters: Sequence[Any], *, is_gradient: bool
) -> int:
    """Adaptive windows have no parameters."""
    window, counts_padding, divisor = Window.adaptive(rank), True, None
    if parameters:
        size, stride, padding, ceil_mode, counts_padding, divisor = parameters
        window = Window.of(rank, size, stride, padding, ceil_mode=ceil_mode)
        require(divisor is None or (type(divisor) is int and divisor != 0), "its divisor")
    if is_gradient and window.has_atomic_gradient:
        require_no_alert(operand)
    shapes = [to.shape, to.shape_of(operand)]
    windows = _pooling(to, window, *(shapes if is_gradient else shapes[::-1]))
    return to.builder.average_pool(operand.id, windows, counts_padding, divisor, is_gradient)


@_for_each_rank("avg_pool{}d.default")
def _average_pool(rank: int, to: Lowering, x: Tensor, *parameters: Any) -> int:
    return _averages(to, x, rank, parameters, is_gradient=False)


@_for_each_rank("_adaptive_avg_pool{}d.default")
def _adaptive_average_pool(rank: int, to: Lowering, x: Tensor, _counts: object) -> int:
    return _averages(to, x, rank, (), is_gradient=False)


@_for_each_rank("avg_pool{0}d_backward.default _adaptive_avg_pool{0}d_backward.default")
def _average_pool_gradient(
    rank: int, to: Lowering, gradient: Tensor, x: Tensor, *parameters: Any
) -> int:
    if not parameters:
        _require_plain_loads(to, gradient)
    elif rank == 2 and x.fake.is_cuda and suggest_memory_format(x.fake) == torch.channels_last:
        require(not any(parameters[2]), "padding, which some versions of eager overlook here")
    return _averages(to, gradient, rank, parameters, is_gradient=True)
