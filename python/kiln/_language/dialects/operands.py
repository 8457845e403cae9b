"""What several dialects do with their operands."""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kiln._base.devices import CPU, CUDA, Device
from kiln._errors import KilnTypeError
from kiln._language.core import dialect, masks, values
from kiln._language.core.callers import Caller
from kiln._language.core.scalars import SymbolicInt
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import current
from kiln._language.dtypes import DType, float32, float64, iinfo, int32, int64, uint8
from kiln._language.ops import elementwise

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
SHIFTS = ("bitwise_left_shift", "bitwise_right_shift")

# The ufuncs that NumPy's operators call, and their names in the Array API.
_OPERATOR_UFUNCS = {
    **{name: name for name in ("add", "subtract", "multiply", "divide", "floor_divide")},
    **{name: name for name in ("remainder", "matmul", "bitwise_and", "bitwise_or", "bitwise_xor")},
    **{name: name for name in COMPARISONS},
    "power": "pow",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
}


def device() -> Device:
    return current().device or CPU


def is_on_cpu() -> bool:
    return device() == CPU


def is_numpys(x: object) -> bool:
    """Whether it is a tensor with NumPy's meanings, as `kiln.arange(n)` is among any others."""
    return isinstance(x, Tensor) and x._dialect.precedence < dialect.Dialect.precedence


def require_one_library(name: str, operands: Sequence[Any]) -> None:
    foreign = [x._dialect for x in operands if isinstance(x, Tensor) and not is_numpys(x)]
    if len({type(each) for each in foreign}) > 1:
        raise KilnTypeError(
            f"{name}: an operator cannot join arrays of two libraries; write kiln.{name}(a, b)"
        )


def refuse_repeated_list(factors: Sequence[Any], is_count: Callable[[Tensor], bool]) -> None:
    has_list = any(isinstance(x, list | tuple) for x in factors)
    if has_list and any(isinstance(x, Tensor) and is_count(x) for x in factors):
        raise KilnTypeError("a list times one number is the list repeated; use kiln.asarray(list)")


def converted(x: Any, dtype: DType) -> Any:
    """An operand of that type. A Python number stays one, and an integer wraps to fit."""
    if isinstance(x, Tensor):
        if x.dtype is dtype:
            return x
        result = elementwise.astype(x, dtype)
        masks.note_recipe(result, f"astype {dtype}", [x])
        return result
    if dtype.kind not in "iu":
        return x
    if isinstance(x, SymbolicInt) and dtype.itemsize < 8:
        return values.tensor("an operator", x, dtype)  # the call fails if it does not fit
    limits = iinfo(dtype)
    return (x - limits.min) % (1 << limits.bits) + limits.min if type(x) is int else x


def remainder(a: Any, b: Any) -> Any:
    """PyTorch's and JAX's, in which a zero has the sign of the dividend and not of the divisor."""
    result = elementwise.apply("remainder", a, b)
    if result.dtype.kind != "f":
        return result
    zero = elementwise.copysign(result, a if isinstance(a, Tensor) else a * 1.0)
    return elementwise.where(result == 0, zero, result)


def saturated(x: Tensor, dtype: DType, nan: int) -> Any:
    """Floats as integers, where those that are too large become the ends of the type."""
    limits, wide = iinfo(dtype), x if x.dtype.itemsize > 2 else elementwise.astype(x, float32)
    result = elementwise.where(
        wide >= float(limits.max + 1), limits.max, elementwise.astype(x, dtype)
    )
    result = elementwise.where(wide <= float(limits.min), limits.min, result)
    return elementwise.where(elementwise.isnan(wide), nan, result)


def cast_natively(x: Tensor, dtype: DType) -> Any:
    """As a library in C++ converts, where the processor decides about floats that do not fit."""
    if x.dtype.kind == "f" and (dtype.kind == "i" or dtype is uint8):
        via = int64 if dtype in (int64, uint8) else int32
        if device()[0] == CUDA:
            x = saturated(x, via, iinfo(via).min if via is int64 or x.dtype is float64 else 0)
        elif x.dtype is float64:
            x = converted(x, via)
    return converted(x, dtype)


def operator_behind(ufunc: Any, method: str, inputs: Sequence[Any]) -> str | None:
    """The operator that NumPy was running for a real array or scalar on its left, if any.

    NumPy would have left it to the other library's array, as it does not a call of the ufunc.
    """
    name = _OPERATOR_UFUNCS.get(ufunc.__name__)
    if name is None or method != "__call__" or isinstance(inputs[0], Tensor | list | tuple):
        return None
    caller = Caller.of("__array_ufunc__")
    if values.is_weak(inputs[0]) or caller.package in ("kiln", "numpy"):
        return None
    if caller.is_operator():
        return name
    callee = caller.callee()
    if isinstance(callee, sys.modules["numpy"].ufunc):
        return None
    if callee is not functools.reduce and getattr(callee, "__module__", None) in (
        operator.add.__module__,
        builtins.__name__,
        "math",
    ):
        return name
    raise KilnTypeError(
        f"{name}: with one of NumPy's values on the left, the operator and np.{ufunc.__name__} "
        f"differ; write either of them out, or kiln.{name}(a, b)"
    )
