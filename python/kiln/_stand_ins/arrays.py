"""Traces NumPy code that would turn traced values into real arrays.

NumPy lets no other type answer `np.asarray(x)`, nor `out[i] = x[i]` after `out = np.zeros(n)`. A
function that fails so is traced again, as a copy whose variables hold a stand-in for NumPy. That is
never the first attempt, since constants are better computed by NumPy itself.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from kiln._language import creation
from kiln._language.tensor import Tensor

# NumPy does not ask traced tensors about these if they come in a list, or as the indices.
_CONVERSIONS = (
    *("array", "asarray", "asanyarray", "ascontiguousarray", "take"),
    *("all", "any", "max", "mean", "min", "prod", "std", "sum", "var"),
)
_CONSTRUCTORS = ("empty", "eye", "full", "ones", "zeros")
_SCALAR_TYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64"),
)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


def _traced_form(name: str) -> Callable[..., Any]:
    real = getattr(sys.modules["numpy"], name)

    def function(*args: Any, **kwargs: Any) -> Any:
        if name in _CONVERSIONS and not _holds_tensor(args):
            return real(*args, **kwargs)
        from kiln._language.numpy_dispatch import apply_function

        return apply_function(real, args, kwargs)

    return function


class _ScalarType(type):
    """Passes for a type such as np.float32, and converts traced tensors as well."""

    def __call__(cls, value: object = 0) -> Any:
        real = cls.__bases__[0]
        return creation.asarray(value, real) if _holds_tensor(value) else real(value)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__[0])

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return other is cls or bool(other == cls.__bases__[0])

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


@functools.cache
def _scalar_type(name: str) -> type:
    return _ScalarType(name, (getattr(sys.modules["numpy"], name),), {})


class _NumPy:
    def __getattr__(self, name: str) -> Any:
        if name in _SCALAR_TYPES:
            return _scalar_type(name)
        if name in _CONVERSIONS + _CONSTRUCTORS:
            return _traced_form(name)
        return getattr(sys.modules["numpy"], name)


def stand_in(value: Any) -> Any:
    """What a variable holds in place of `value`."""
    numpy = sys.modules["numpy"]
    if value is numpy:
        return _NumPy()
    for name in _CONVERSIONS + _CONSTRUCTORS:
        if value is getattr(numpy, name):
            return _traced_form(name)
    return value
