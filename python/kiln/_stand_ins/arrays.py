"""Traces NumPy code that would turn traced values into real arrays.

NumPy lets no other type answer `np.asarray(x)`, nor `out[i] = x[i]` after `out = np.zeros(n)`. A
function that fails so is traced again, as a copy whose variables hold a stand-in for NumPy. That is
never the first attempt, since constants are better computed by NumPy itself.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable
from typing import Any

from kiln import _core
from kiln._bytecode import Chain
from kiln._language import arrange, creation, values
from kiln._language.graph import builtin, is_numpy
from kiln._language.storage import ElementsNeededError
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


class Extent(enum.Enum):
    """Which arrays become traced, in the order tried.

    Too few leave a real array where a traced value is stored or looked up. Too many keep NumPy from
    computing with constants, as in `np.linalg.inv(np.eye(3))`, and end up in caches.
    """

    CONVERTED = enum.auto()  # only those that are made of traced tensors
    CONSTRUCTED = enum.auto()  # also those of np.zeros and its kin
    ALL = enum.auto()  # every new array of NumPy's, and those in variables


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


class _Lenient:
    """A function, ufunc or submodule of NumPy that takes lists of traced tensors as well."""

    def __init__(self, real: Any, extent: Extent) -> None:
        self._real, self._extent = real, extent

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._real, name)
        return _Lenient(member, self._extent) if _is_function(member) else member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._real(*args, **kwargs)
        except ElementsNeededError:
            if not any(isinstance(x, list | tuple) and _holds_tensor(x) for x in args):
                raise
            given = (creation.asarray(x) if _holds_tensor(x) else x for x in args)
            return self._real(*given, **kwargs)
        if self._extent is Extent.ALL and _is_new_array(result, [*args, *kwargs.values()]):
            return creation.asarray(result)
        return result


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_new_array(result: Any, given: list[Any]) -> bool:
    if not is_numpy(result, "ndarray") or result.ndim == 0 or result.dtype.kind not in "biuf":
        return False
    shares_memory = sys.modules["numpy"].may_share_memory
    return not any(is_numpy(x, "ndarray") and shares_memory(x, result) for x in given)


class _Joiner:
    """np.r_ or np.c_, without their directives in strings."""

    def __init__(self, name: str) -> None:
        self._name, self._real = name, getattr(sys.modules["numpy"], name)

    @builtin
    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not _holds_tensor(items):
            return self._real[key]
        items = tuple(self._real[x] if isinstance(x, slice) else x for x in items)
        given = [x if values.is_weak(x) else values.tensor(self._name, x) for x in items]
        dtype = creation.result_type(*given)
        parts = [values.tensor(self._name, x, dtype) for x in given]
        if self._name == "r_":
            return arrange.concat([x if x.ndim else x[None] for x in parts])
        return arrange.concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in parts], -1)


def _function(real: Any, is_only_called: bool, extent: Extent) -> Any:
    numpy, held = sys.modules["numpy"], real
    for name in _CONVERSIONS + (() if extent is Extent.CONVERTED else _CONSTRUCTORS):
        if real is getattr(numpy, name):
            held = _traced_form(name)
    is_numpys = (
        real is numpy.linalg
        or isinstance(real, numpy.ufunc)
        or (_is_function(real) and getattr(real, "__module__", None) in ("numpy", "numpy.linalg"))
    )
    return _Lenient(held, extent) if is_only_called and is_numpys else held


class _NumPy:
    def __init__(self, chains: list[Chain], extent: Extent) -> None:
        self._chains, self._extent = chains, extent

    def __getattr__(self, name: str) -> Any:
        if name in ("r_", "c_"):
            return _Joiner(name)
        uses = [chain.is_called for chain in self._chains if chain.steps[:1] == ((True, name),)]
        # Until the last attempt, a type that is never called stays itself, for `kind is np.int8`.
        if name in _SCALAR_TYPES and ({*uses} != {False} or self._extent is Extent.ALL):
            return _scalar_type(name)
        return _function(getattr(sys.modules["numpy"], name), {*uses} == {True}, self._extent)


def stand_in(chains: list[Chain], value: Any, extent: Extent) -> Any:
    """What a variable holds in place of `value`."""
    if value is sys.modules["numpy"]:
        return _NumPy(chains, extent)
    if extent is Extent.ALL and _core.classify(value)[0] == "array":
        return creation.asarray(value)
    return _function(value, all(chain.is_called for chain in chains), extent)
