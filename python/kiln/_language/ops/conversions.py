"""The conversions that NumPy refuses when it stores a value."""

from __future__ import annotations

import math
from typing import Any

from kiln._errors import KilnOverflowError, KilnTypeError, KilnValueError
from kiln._language.core import values
from kiln._language.core.scalars import Symbolic, SymbolicFloat
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import is_numpy
from kiln._language.dtypes import DType, float64, iinfo, is_float8

_KINDS = "buif"


def require_castable(name: str, value: Any, to: DType, casting: str) -> None:
    """Applies one of NumPy's rules for `casting=`. A Python number has only a kind."""
    if values.is_weak(value):
        kinds = "f" if isinstance(value, float) else _KINDS if isinstance(value, bool) else "uif"
        is_equal = is_safe = is_kind = to.kind in kinds
        source = f"a Python {value.__class__.__name__}"
    else:
        dtype = (value if isinstance(value, Tensor) else values.tensor(name, value)).dtype
        is_equal, is_kind = dtype is to, _KINDS.index(dtype.kind) <= _KINDS.index(to.kind)
        if is_float8(dtype) or is_float8(to):  # ml_dtypes has rules of its own
            is_safe = is_kind = is_equal
        else:
            is_safe = values.builder().promote_types(dtype.name, to.name) == to.name
        source = dtype.name
    rules = {"no": is_equal, "equiv": is_equal, "safe": is_safe, "same_kind": is_kind}
    if casting not in (*rules, "unsafe"):
        raise KilnValueError(f"{name}: casting is one of {', '.join(rules)} and unsafe")
    if not rules.get(casting, True):
        raise KilnTypeError(f"{name}: casting={casting!r} forbids a cast from {source} to {to}")


def _require_number_fits(name: str, number: float, to: DType) -> None:
    if math.isnan(number):
        raise KilnValueError(f"{name}: NaN cannot be stored in {to}")
    if math.isinf(number) or not iinfo(to).min <= int(number) <= iinfo(to).max:
        raise KilnOverflowError(f"{name}: {number} is out of range for {to}")


def _check_fits(name: str, x: Any, to: DType) -> None:
    limits = iinfo(to)
    if x.dtype.kind == "f":
        wide = values.tensor(name, x, float64)
        # The least int64 has no neighbour below it among the floats.
        fits = ((wide > limits.min - 1.0) | (wide == limits.min)) & (wide < limits.max + 1.0)
    elif x.dtype.kind == "b" or iinfo(x.dtype).max <= limits.max:
        return
    else:
        fits = (x >= limits.min) & (x <= limits.max)
    message = f"{name}: a number that is stored in {to} is NaN or out of its range"
    values.builder().check(fits._id, "value", message)


def require_storable(name: str, value: Any, to: DType, *, as_array: bool = False) -> None:
    """Arrays are cast whatever they hold, but a single number must fit an integer type.

    NumPy's own scalars must fit only a signed type, and not where they are taken `as_array`.
    """
    if to.kind not in "iu":
        return
    if isinstance(value, list | tuple):
        for item in value:
            require_storable(name, item, to)
    elif values.is_weak(value) or (to.kind == "i" and not as_array):
        if isinstance(value, SymbolicFloat) or (isinstance(value, Tensor) and value._is_scalar()):
            _check_fits(name, values.tensor(name, value), to)
        elif is_numpy(value, "generic") or (
            isinstance(value, int | float) and not isinstance(value, Symbolic)
        ):
            _require_number_fits(name, value, to)
