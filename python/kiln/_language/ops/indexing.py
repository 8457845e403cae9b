"""NumPy's indexing, and writes."""

from __future__ import annotations

import contextvars
import dataclasses
import operator
from typing import Any

from kiln import _core
from kiln._errors import KilnIndexError, KilnTypeError, KilnValueError
from kiln._language.core import layouts, masks, values
from kiln._language.core.scalars import SymbolicInt
from kiln._language.core.storage import ElementsNeededError, Scope, Storage
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import Size, is_numpy
from kiln._language.core.values import builder, wrap
from kiln._language.ops import (
    arrange,
    checks,
    conversions,
    creation,
    elementwise,
    selections,
    views,
)

_LONGEST = 1 << 62

# By the name of a ufunc, how its method `at` combines.
COMBINERS = {
    "add": "sum",
    "subtract": "sum",
    "multiply": "product",
    "minimum": "min",
    "maximum": "max",
}

# Whether a mask that is a real array stands for the positions that it selects now. That gives
# x[mask] a size, but each new mask then costs a trace, so it is never the first attempt.
reads_masks = contextvars.ContextVar("reads_masks", default=False)


@dataclasses.dataclass
class _Selection:
    """A key, after its ints, slices and new axes have been applied."""

    base: Tensor
    arrays: dict[int, Tensor]  # integer arrays or one mask, by their first axis in `base`
    position: int  # of the arrays' shape among the other axes
    is_element: bool  # ints alone, one for each axis
    is_copy: bool  # an int was given as an array of rank 0

    def mask(self) -> tuple[Scope, Tensor] | None:
        """The boolean array, with an axis for each axis of `base` from its own first on."""
        if not any(array.dtype.kind == "b" for array in self.arrays.values()):
            return None
        (first, mask), *others = self.arrays.items()
        if mask._scope is not None and mask._scope.mask is not None:
            raise mask._scope.refusal("index")
        if others or mask._scope:
            raise KilnTypeError("index: a boolean mask cannot be combined with other index arrays")
        covered = self.base._sizes[first : first + mask.ndim]
        for own, other in zip(mask._sizes, covered, strict=True):
            try:
                builder().require(builder().compute("equal", [own, other]), "the mask does not fit")
            except KilnValueError:
                raise KilnIndexError(
                    f"index: a mask of shape {mask.shape} does not fit shape {self.base.shape} "
                    f"at axis {first}"
                ) from None
        trailing = self.base.ndim - first - mask.ndim
        return Scope(masks.snapshot(mask), trailing), mask[(..., *[None] * trailing)]


def _entry(item: Any) -> Any:
    """None, Ellipsis, a slice, an int or a tensor."""
    if item is None or item is ... or isinstance(item, slice | Tensor | SymbolicInt):
        return item
    if (isinstance(item, int) and not isinstance(item, bool)) or is_numpy(item, "integer"):
        return max(-_LONGEST, min(int(item), _LONGEST))
    if isinstance(item, list | tuple | range) or (
        hasattr(item, "shape") and not is_numpy(item, "generic")
    ):
        array = values.tensor("index", item)
        return (
            elementwise.astype(array, "int64")
            if 0 in array._sizes and not hasattr(item, "shape")
            else array
        )
    if isinstance(item, bool) or is_numpy(item, "bool"):
        raise KilnTypeError(f"index: {item!r} is not supported as a key; None adds an axis")
    raise KilnIndexError(
        f"index: {item!r} is not an int, a slice, None, ..., an integer array or a boolean mask"
    )


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype.kind == "b":
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


def _bound(bound: Any) -> Size | None:
    if bound is None:
        return None
    if is_numpy(bound, "integer") or type(bound) is int:
        return max(-_LONGEST, min(operator.index(bound), _LONGEST))
    return values.size("slice", bound, "a bound")


def _is_one_index(entry: Tensor) -> bool:
    return entry._scope is None and not entry._sizes and entry.dtype.kind != "b"


def _chosen(view: _core.View, axis: int, index: Tensor) -> _core.View:
    """Selects from the axis at the position that `index` holds now."""
    extent, known = builder().view_shape(view)[axis], index._storage.choices
    key = index._id, index._version, str(extent)
    if key not in known:
        known[key] = builder().choose(index._id, extent)
    return builder().chosen(view, axis, known[key])


def _select(x: Tensor, key: object) -> _Selection:
    x = values.tensor("index", x)
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    view, rank = x._as_view, len(x._sizes)
    spare = rank - sum(map(_axes_taken, entries))
    if spare < 0:
        raise KilnIndexError(f"index: {rank - spare} indices are too many for shape {x.shape}")
    if sum(entry is ... for entry in entries) > 1:
        raise KilnIndexError("index: only one ... is allowed")

    axis, arrays, is_copy = 0, {}, False
    advanced: list[tuple[int, int]] = []  # the place in the key and the axis of ints and arrays
    for place, entry in enumerate(entries):
        if entry is ...:
            axis += spare
        elif entry is None:
            view = builder().expanded(view, axis)
            axis += 1
        elif isinstance(entry, slice):
            step = 1 if entry.step is None else values.integer("slice", entry.step, "the step")
            view = builder().sliced(view, axis, _bound(entry.start), _bound(entry.stop), step)
            axis += 1
        elif isinstance(entry, Tensor) and _is_one_index(entry):
            advanced.append((place, axis))
            view, is_copy = _chosen(view, axis, entry), is_copy or not entry._is_scalar()
        elif isinstance(entry, Tensor):
            advanced.append((place, axis))
            arrays[axis] = entry
            axis += _axes_taken(entry)
        else:
            advanced.append((place, axis))
            view = builder().selected(view, axis, values.size("index", entry))
    # As in NumPy, the arrays' shape goes first unless they stand together in the key.
    together = bool(advanced) and advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    is_element = not arrays and len(advanced) == len(entries) == rank
    base, first = x._viewed(view), min(arrays, default=0)
    mask = selections.mask_behind(list(arrays.values()))
    if mask is not None and all(axis == first + k for k, axis in enumerate(arrays)):
        covered = base.shape[first : first + mask.ndim]
        if covered == mask.shape:
            arrays = {first: mask}
    if not together and len(arrays) == 1 and arrays[first].dtype.kind == "b":
        count = arrays[first].ndim
        base = views.moveaxis(base, range(first, first + count), range(count))
        arrays = {0: arrays[first]}
    return _Selection(base, arrays, advanced[0][1] if together else 0, is_element, is_copy)


def _with_masks_read(x: Tensor, key: object) -> object:
    if not reads_masks.get():
        return key
    import numpy as np

    items: list[Any] = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        is_listed = isinstance(item, list) and {type(each) for each in item} == {bool}
        if is_listed or (is_numpy(item, "ndarray") and item.dtype == bool and item.ndim > 0):
            # A copy, so that the guards of jit know that the elements were read.
            items[place] = mask = np.array(item)
            _select(x, tuple(items)).mask()  # which checks that it fits
            return (*items[:place], *mask.nonzero(), *items[place + 1 :])
    return key


def get_item(x: Tensor, key: object) -> Tensor:
    if selections.is_selection(x):
        narrowed = selections.narrowed(x, key)
        return selections.view(x, key) if narrowed is None else get_item(*narrowed)
    selection = _select(x, _with_masks_read(x, key))
    base, arrays = selection.base, selection.arrays
    if selection.is_element:  # a value, which later writes leave alone
        return wrap(base._id)
    if not arrays:
        return layouts.like(layouts.row_major(base), base) if selection.is_copy else base
    if masked := selection.mask():
        return Tensor(x._trace, Storage(base._id, is_lent=True), scope=masked[0])
    result = values.pointwise(
        "index",
        [selections.safe_index(index) for index in arrays.values()],
        lambda indices: builder().gather(base._id, list(arrays), indices, selection.position),
    )
    if result._scope is None:
        arrange.check_unread(base, arrays)
    layouts.gathered(result, base, arrays, selection.position)
    scope, spare = result._scope, base.ndim - len(arrays)
    if scope is None or spare == 0:
        return result
    if scope.mask is None:
        raise scope.refusal("index")
    return result._scoped(Scope(scope.mask, scope.trailing_axes + spare - selection.position))


def own_storage(name: str, target: Tensor) -> None:
    """Readies the memory of `target` for a write."""
    storage = target._storage
    if target._read_only:
        raise KilnValueError(
            f"{name}: a broadcast, diagonal or window view is read-only; copy it first"
        )
    if storage.retypes is not None:
        raise KilnTypeError(f"{name}: cannot write through a view of another type here")
    if storage.is_lent:
        storage.strides = target._strides
        storage.id, storage.is_lent = builder().astype(storage.id, target.dtype.name), False
    if storage.capture is not None:
        storage.capture.updated = True
    if storage.parameter is not None:
        target._trace.written.add(storage.parameter)
        target._trace.parameter_writes[target.dtype.name] += 1
    while storage.forks:
        storage.forks.pop().settle(target._trace)
    storage.version += 1


def require_traced(name: str, target: object) -> None:
    if not isinstance(target, Tensor):
        raise ElementsNeededError(
            f"{name}: cannot store traced values in a real {type(target).__name__}; pass it as an "
            "argument, or make it with kiln.zeros or np.zeros_like(x)"
        )
    if target._scope is None and target._is_scalar():
        raise KilnTypeError(f"{name}: a scalar cannot be written into; make an array with np.array")


def assign(target: Tensor, value: object) -> None:
    """target[...] = value"""
    storage = values.tensor("assignment", target)._storage
    # `x[a:b] += y` ends by assigning the view that it has just updated to itself.
    is_alias = isinstance(value, Tensor) and value._storage is storage
    if (
        isinstance(value, Tensor)
        and is_alias
        and builder().same_view(value._as_view, target._as_view)
    ):
        return
    if storage.retypes is not None:
        source = values.operand("assignment", value)
        bits = builder().filled("assignment", target._sizes, target.dtype.name, source)
        dtype = builder().dtype(storage.retypes.id)
        assign(target._retyped(dtype), wrap(builder().reinterpret(bits, dtype)))
        return
    source = values.operand("assignment", value)
    own_storage("assignment", target)
    if storage.parameter is None and target._is_whole():
        storage.id = builder().filled("assignment", target._sizes, target.dtype.name, source)
    else:
        builder().write(storage.id, target._as_view, source)


def fill(x: Tensor, value: object) -> None:
    if not values.is_weak(value) and values.tensor("fill", value).ndim:
        raise KilnValueError("fill: the value must be one number")
    if not x._is_scalar():  # of a scalar, NumPy fills a copy
        set_item(x, ..., value)


def store_result(name: str, target: Tensor, result: Tensor) -> None:
    """Assigns as `+=` and `out=` do, which refuse to change the kind of a number."""
    if "buif".index(result.dtype.kind) > "buif".index(target.dtype.kind):
        raise KilnTypeError(
            f"{name}: the result is {result.dtype}, which cannot be stored in place into "
            f"{target.dtype}; make a new tensor, or convert with astype"
        )
    if selections.is_selection(target) and result._scope == target._scope:
        target, result = target._scoped(None), result._scoped(None)
    if result.ndim > target.ndim:
        raise KilnValueError(
            f"{name}: a result of shape {result.shape} does not fit {target.shape}"
        )
    assign(target, result)


def _scatter(target: Tensor, selection: _Selection, value: object, combiner: str) -> None:
    arrays = selection.arrays
    if scope := next(filter(None, (index._scope for index in arrays.values())), None):
        raise scope.refusal("assignment")
    if target._storage.retypes is not None:
        changed = target.copy()
        _scatter(changed, selection, value, combiner)
        assign(target, changed)
        return
    key = list(arrays), [index._id for index in arrays.values()], selection.position, True
    source = values.operand("assignment", value)
    arrange.check_unread(target, arrays)
    own_storage("assignment", target)
    builder().scatter(target._storage.id, target._as_view, key, source, combiner, True)


def _replace(target: Tensor, selection: _Selection, value: object) -> None:
    indices = list(selection.arrays.values())
    orders = [layouts.order_of(index) for index in indices if index.ndim > 1]
    if values.is_weak(value) or all(order == sorted(order) for order in orders):
        _scatter(target, selection, value, "replace")
        return
    # NumPy follows such indices through memory, so another value may be its last.
    given = values.tensor("assignment", value, target.dtype).copy()
    ids = [layouts.row_major(index)._id for index in indices]
    _scatter(target, selection, given, "replace")
    kept = wrap(builder().gather(target._id, list(selection.arrays), ids, selection.position))
    message = "assignment: equal indices have different values, and the indices are not row-major"
    checks.require((kept == given) | ((kept != kept) & (given != given)), "value", message)


def apply_at(ufunc: str, x: Tensor, key: object, value: Any) -> None:
    """np.add.at and its kin, which act once for each time that an index appears."""
    name = f"np.{ufunc}.at"
    # NumPy makes an array of a Python number. A small whole one is exact in x's own type.
    is_count = type(value) is int and abs(value) <= 1 << 8
    fits = type(value) is int and 0 <= value < 1 << 7 and x.dtype.kind in "iu"
    terms: Any = values.tensor(name, value, x.dtype if fits else None)
    selection = _select(x, key)
    base = selection.base
    if not selection.arrays or selection.mask():
        changed = elementwise.apply(ufunc, get_item(x, key), terms)
        set_item(x, key, elementwise.astype(changed, x.dtype))
        return
    common = x.dtype if is_count and x.dtype.kind == "f" else creation.result_type(x, terms)
    # Integers wrap alike in any width, but do not compare alike.
    wraps = x.dtype.kind in "iu" and terms.dtype.kind != "f" and ufunc not in ("minimum", "maximum")
    if x.dtype.kind != "f" and common is not x.dtype and not wraps:
        raise KilnTypeError(
            f"{name}: each step with terms of {terms.dtype} would be rounded to {x.dtype} in turn; "
            "convert the terms or the target with astype"
        )
    terms = values.tensor(name, terms, x.dtype if wraps else common)
    target = base if terms.dtype is x.dtype else values.tensor(name, base, terms.dtype)
    _scatter(target, selection, -terms if ufunc == "subtract" else terms, COMBINERS[ufunc])
    assign(base, target)


def set_item(x: Tensor, key: object, value: object) -> None:
    if selections.is_selection(x) and (narrowed := selections.narrowed(x, key)):
        x, key = narrowed
    # A number needs no positions, so a new mask then needs no new trace.
    key = key if isinstance(value, int | float) else _with_masks_read(x, key)
    require_traced("assignment", x)
    selection = _select(x, key)
    base = selection.base
    if x._trace.library in ("numpy", "kiln"):
        conversions.require_storable("assignment", value, x.dtype, as_array=bool(selection.arrays))
        if selection.is_element and not values.is_weak(value):
            value = values.tensor("assignment", value)
            if value.ndim:
                raise KilnValueError(f"assignment: shape {value.shape} does not fit one element")
    if not selection.arrays:
        if isinstance(value, list | tuple) and values.tensor("assignment", value).ndim > base.ndim:
            raise KilnValueError(f"assignment: the list is nested too deep for shape {base.shape}")
        assign(base, value)
        return
    masked = selection.mask()
    if masked is None:
        _replace(base, selection, value)
        return
    scope, mask = masked
    if isinstance(value, Tensor) and value._scope == scope:
        value = wrap(value._id)
    elif not scope.stretches(values.tensor("assignment", value)._sizes):
        raise scope.refusal("assignment")
    assign(base, elementwise.where(mask, values.tensor("assignment", value, base.dtype), base))
