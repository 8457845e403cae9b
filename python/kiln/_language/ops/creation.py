"""New tensors. A module knows no device, so `device` counts only outside a trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kiln import _core
from kiln._errors import KilnValueError
from kiln._language.core import layouts, values
from kiln._language.core.scalars import fixed, wrap_size
from kiln._language.core.storage import Storage
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import builtin, operation
from kiln._language.core.values import ShapeLike, builder, tensor, wrap
from kiln._language.dtypes import DType, as_dtype, dtype_of, float64, refuse_float8
from kiln._language.ops import elementwise, views


def _type_or(dtype: object, default: object) -> DType:
    return as_dtype(default if dtype is None else dtype)


@builtin
def asarray(x: Any, dtype: object = None, copy: bool | None = None) -> Any:
    """kiln.asarray while tracing."""
    if not (isinstance(x, Tensor) and x._scope is not None):
        x = tensor("asarray", x, None if dtype is None else as_dtype(dtype))
    return elementwise.astype(x, _type_or(dtype, x.dtype), copy=bool(copy))


def result_type(*arrays_and_dtypes: object) -> DType:
    """The element type that NumPy 2 gives to an operation on these tensors, types and numbers."""
    result, weak = as_dtype("bool"), 0
    types = [dtype_of(x) for x in arrays_and_dtypes if not values.is_weak(x)]
    for dtype in sorted(types, key=lambda dtype: dtype.kind != "f"):
        result = as_dtype(_core.Builder.promote_types(result.name, dtype.name))
    for number in filter(values.is_weak, arrays_and_dtypes):
        weak = max(weak, isinstance(number, float) + (not isinstance(number, bool)))
    own = {"b": 0, "f": 2}.get(result.kind, 1)
    return result if weak <= own else as_dtype(float if weak == 2 else int)


@operation
def full(shape: ShapeLike, fill_value: Any, dtype: object = None, *, device: object = None) -> Any:
    """A tensor of one value, by default of that value's type."""
    value = tensor("full", fill_value, None if dtype is None else as_dtype(dtype))
    filled = builder().filled("full", values.sizes("full", shape), value.dtype.name, value._id)
    return Tensor(value._trace, Storage(filled, is_array=True))


@operation
def zeros(shape: ShapeLike, dtype: object = None, *, device: object = None) -> Any:
    """Zeros, by default of float64."""
    return full(shape, 0, _type_or(dtype, float64))


@operation
def ones(shape: ShapeLike, dtype: object = None, *, device: object = None) -> Any:
    """Ones, by default of float64."""
    return full(shape, 1, _type_or(dtype, float64))


@operation
def empty(shape: ShapeLike, dtype: object = None, *, device: object = None) -> Any:
    """A tensor to assign into, by default of float64."""
    return zeros(shape, dtype)


@operation
def full_like(x: Any, /, fill_value: Any, dtype: object = None, *, device: object = None) -> Any:
    """One value in the shape, and by default the type, of x."""
    x = x if isinstance(x, Tensor) else tensor("full_like", x)
    return layouts.like(full(x.shape, fill_value, _type_or(dtype, x.dtype)), x)


@operation
def zeros_like(x: Any, /, dtype: object = None, *, device: object = None) -> Any:
    """Zeros in the shape, and by default the type, of x."""
    return full_like(x, 0, dtype)


@operation
def ones_like(x: Any, /, dtype: object = None, *, device: object = None) -> Any:
    """Ones in the shape, and by default the type, of x."""
    return full_like(x, 1, dtype)


@operation
def empty_like(x: Any, /, dtype: object = None, *, device: object = None) -> Any:
    """A tensor to assign into, in the shape, and by default the type, of x."""
    return zeros_like(x, dtype)


def _number(name: str, value: Any) -> Any:
    values.scalar(name, value)
    return value if isinstance(value, int | float) else value.item()


@operation
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: object = None, *, device: object = None
) -> Any:
    """From start up to but not including stop, by default as int64 or float64."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = (_number("arange", each) for each in (start, stop, step))
    step = fixed(step)
    if step == 0:
        raise KilnValueError("arange: the step cannot be zero")
    if all(isinstance(each, int) for each in (start, stop, step)):
        steps = -((start - stop) // step) if step < 0 else (stop - start + step - 1) // step
        count = builder().compute("max", [values.size("arange", steps), 0])
        positions = wrap(builder().iota(count))
    else:
        span = (fixed(stop) - fixed(start)) / step
        if not math.isfinite(span):
            raise KilnValueError(
                f"arange: the range from {start} to {stop} by {step} has no length"
            )
        positions = wrap(builder().iota(values.size("arange", max(math.ceil(span), 0))))
        # NumPy's own step, which has been rounded once more.
        step = float((fixed(start) + step) - fixed(start))
    result = positions * step + start
    return elementwise.astype(result, _type_or(dtype, result.dtype), copy=False)


@operation
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: object = None,
    device: object = None,
) -> Any:
    """`num` evenly spaced values from start to stop, by default of their floating type."""
    refuse_float8("linspace", start, stop)
    count = values.size("linspace", num, "the count")
    first, last = (tensor("linspace", end, float64) for end in (start, stop))
    positions = wrap(builder().iota(count))[(..., *[None] * max(first.ndim, last.ndim))]
    gaps = builder().compute("max", [builder().compute("sub", [count, int(endpoint)]), 1])
    intervals = wrap_size(positions._trace, gaps)
    result = positions * ((last - first) / intervals) + first
    if endpoint:
        result = elementwise.where(positions == intervals, last, result)
    ends = result_type(
        *(end if values.is_weak(end) else tensor("linspace", end) for end in (start, stop)), 1.0
    )
    to = _type_or(dtype, ends)
    return elementwise.astype(elementwise.floor(result) if to.kind in "iu" else result, to)


@operation
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: object = None,
    *,
    device: object = None,
) -> Any:
    """Ones on the k-th diagonal and zeros elsewhere, by default of float64."""
    rows, columns = (
        wrap(builder().iota(values.size("eye", count)))
        for count in (n_rows, n_rows if n_cols is None else n_cols)
    )
    return elementwise.astype(columns - rows[:, None] == k, _type_or(dtype, float64))


def grid_lines(arrays: Sequence[Any], indexing: str) -> list[Any]:
    """Each vector along its own axis of the grid."""
    if indexing not in ("xy", "ij"):
        raise KilnValueError(f'meshgrid: indexing is "xy" or "ij", not {indexing!r}')
    places = list(range(len(arrays)))
    if indexing == "xy":
        places[:2] = reversed(places[:2])
    return [
        views.reshape(array, [-1 if axis == place else 1 for axis in range(len(arrays))])
        for array, place in zip(arrays, places, strict=True)
    ]


@operation
def meshgrid(*arrays: Any, indexing: str = "xy") -> Any:
    """A grid of coordinates for each vector. With "xy" the first two axes are swapped."""
    grids = views.broadcast_arrays(*grid_lines(arrays, indexing))
    return tuple(map(layouts.row_major, grids))
