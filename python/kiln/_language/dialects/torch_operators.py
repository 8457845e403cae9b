"""PyTorch's promotion, and its functions of corresponding elements."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from kiln._base import libraries
from kiln._errors import KilnTypeError
from kiln._language.core import values
from kiln._language.core.scalars import Symbolic
from kiln._language.core.tensor import Tensor
from kiln._language.core.trace import current, is_numpy
from kiln._language.dialects import operands
from kiln._language.dtypes import (
    DType,
    as_dtype,
    finfo,
    float8_e4m3fn,
    float32,
    float64,
    int64,
    is_float8,
)
from kiln._language.ops import checks, creation, elementwise, indexing, powers, products

_NOT_FOR_BOOLS = (
    "abs",
    "negative",
    "positive",
    "floor_divide",
    "remainder",
    "pow",
    *operands.SHIFTS,
)


def torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def default_dtype() -> DType:
    return as_dtype(current().setting("torch.get_default_dtype()"))


def is_half(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.itemsize == 2


def refuse_types(name: str, *given: Any) -> NoReturn:
    types = " and ".join(str(x.dtype) for x in given if isinstance(x, Tensor))
    raise KilnTypeError(f"{name}: PyTorch does not take {types} here; convert with x.to(dtype)")


def _autocast_setting(name: str) -> Any:
    return current().setting(f"torch.{name}({'cpu' if operands.is_on_cpu() else 'cuda'!r})")


def refuse_autocast(name: str, *given: Any) -> None:
    """For an operation that autocast may run in float32, on some device or version."""
    has_halves = any(isinstance(x, Tensor) and is_half(x.dtype) for x in given)
    if has_halves and _autocast_setting("is_autocast_enabled"):
        raise KilnTypeError(
            f"{name}: torch.autocast may change the type of this operation; convert the tensor "
            "with x.float(), or use the function of kiln"
        )


def operand(name: str, value: Any) -> Any:
    """A Python number or a tensor."""
    if is_numpy(value, "generic"):
        return float(value) if is_numpy(value, "bool") else value.item()
    if isinstance(value, int | float) and not (
        values.is_weak(value) or isinstance(value, Symbolic)
    ):
        return float(value) if isinstance(value, float) else int(value)
    return values.traced(name, value)


def is_number(x: Any) -> bool:
    """PyTorch takes NumPy's scalars for Python's."""
    return not isinstance(x, Tensor) or (operands.is_numpys(x) and x._is_scalar())


def is_numpy_array(x: Any) -> bool:
    return operands.is_numpys(x) and not is_number(x)


def cast(x: Tensor, dtype: DType) -> Any:
    """x.to(dtype). PyTorch reaches a float8 through float32."""
    if is_float8(dtype) and x.dtype is not dtype:
        x = operands.converted(x, float32)
        if dtype is float8_e4m3fn and libraries.torch_saturates_e4m3():
            x = elementwise.clip(x, finfo(dtype).min, finfo(dtype).max)
    return operands.cast_natively(x, dtype)


def stored_as(value: Any, dtype: DType) -> Any:
    """What is assigned to a tensor of `dtype`, already cast if either type is a float8."""
    is_cast = isinstance(value, Tensor) and (is_float8(dtype) or is_float8(value.dtype))
    return cast(value, dtype) if is_cast else value


def _refuse_mixed_float8(types: Sequence[DType]) -> None:
    if any(map(is_float8, types)) and len(set(types)) > 1:
        raise KilnTypeError("PyTorch does not promote float8 types; convert with x.to(dtype)")


def promote_types(a: DType, b: DType) -> DType:
    """As NumPy's, but no integer widens a float."""
    _refuse_mixed_float8([a, b])
    if (a.kind == "f") != (b.kind == "f"):
        return a if a.kind == "f" else b
    if a is not b and any(each.kind == "u" and each.itemsize > 1 for each in (a, b)):
        raise KilnTypeError(f"PyTorch does not promote {a} and {b}; convert with x.to(dtype)")
    return creation.result_type(a, b)


def _kind(x: Any) -> int:
    if isinstance(x, Tensor):
        return {"b": 0, "f": 2}.get(x.dtype.kind, 1)
    return 2 if isinstance(x, float) else int(not isinstance(x, bool))


def result_type(*given: Any) -> DType:
    """Tensors with axes decide, unless one of rank 0, or then a number, is of a higher kind."""
    _refuse_mixed_float8([x.dtype for x in given if not is_number(x)])
    kind = max(map(_kind, given))
    tensors = [x for x in given if not is_number(x) and _kind(x) == kind]
    deciding: list[DType] = [x.dtype for x in tensors if x.ndim] or [x.dtype for x in tensors]
    if deciding:
        return functools.reduce(promote_types, deciding)
    return default_dtype() if kind == 2 else int64 if kind else as_dtype(bool)


def promoted(name: str, *given: Any) -> list[Any]:
    given = tuple(operand(name, x) for x in given)
    dtype = result_type(*given)
    if not any(isinstance(x, Tensor) for x in given):
        given = values.tensor(name, given[0], dtype), *given[1:]
    return [operands.converted(x, dtype) for x in given]


def floating(x: Tensor) -> Any:
    return x if x.dtype.kind == "f" else operands.converted(x, default_dtype())


def _unrounded(name: str, given: Sequence[Any]) -> int | None:
    """The scalar operand that a 16-bit operation takes in float32, without rounding it first."""
    on_cpu, scales = operands.is_on_cpu(), name in ("multiply", "divide", "floor_divide")
    if not (scales or (name in ("add", "subtract") and not on_cpu)):
        return None
    if is_number(given[1]) or (on_cpu and given[1].ndim == 0):
        return 1
    return 0 if is_number(given[0]) and (name == "multiply" or not on_cpu) else None


def _is_exact(number: Any, dtype: DType) -> bool:
    """Whether it is a constant that the type holds, so that the cheaper operation is the same."""
    limits = finfo(dtype)
    if type(number) not in (int, float) or not limits.smallest_normal <= abs(number) <= limits.max:
        return False
    return (2 * math.frexp(number)[0] / limits.eps).is_integer()


def _times_reciprocal(x: Tensor, number: Any) -> Any:
    """How PyTorch divides by a number on a GPU."""
    working = float32 if is_half(x.dtype) else x.dtype
    inverse = elementwise.reciprocal(values.tensor("divide", number, float64))
    product = operands.converted(x, working) * operands.converted(inverse, working)
    return operands.converted(product, x.dtype)


def compute(name: str, *given: Any) -> Any:
    """An operator, or another function that promotes as they do."""
    given = tuple(operand(name, x) for x in given)
    operands.require_one_library(name, given)
    first, last = given[0], given[-1]
    if name == "divide" and (is_number(first) or (is_numpy_array(first) and operands.is_on_cpu())):
        refuse_autocast(name, last)
        inverse = last._dialect.claim(elementwise.reciprocal(floating(last)))
        return compute("multiply", inverse, first)
    if any(map(is_numpy_array, given)):
        return _with_numpy(name, given)
    if name == "matmul":
        return matmul(*given)
    dtype = result_type(*given)
    if name == "divide" and dtype.kind != "f":
        dtype = default_dtype()
    if name == "subtract" and 0 in map(_kind, given):
        refuse_types(name, *given)
    if name in _NOT_FOR_BOOLS and dtype.kind == "b":
        refuse_types(name, *given)
    if name == "positive":
        return first
    if name == "pow":
        last = powers.known_root(last, (0.5, -0.5))
        given = first, last
    ready = [operands.converted(x, dtype) for x in given]
    if name == "pow":
        refuse_autocast(name, *given)
        if type(last) is int and ready[1] is not last and ready[1] != last:
            raise KilnTypeError(f"pow: the exponent {last} does not fit {dtype}")
        if type(last) is float and last == -0.5:
            return elementwise.rsqrt(ready[0])
    if name in ("floor_divide", "remainder"):
        checks.require_divisor(name, ready[1], dtype)
    if name == "remainder":
        return operands.remainder(*ready)
    if name == "divide" and is_number(last) and not operands.is_on_cpu():
        return _times_reciprocal(ready[0], last)
    place = _unrounded(name, given) if is_half(dtype) and len(given) == 2 else None
    if place is not None and not _is_exact(given[place], dtype):
        ready[place] = given[place]
        wide = elementwise.apply(name, *(operands.converted(x, float32) for x in ready))
        return operands.converted(wide, dtype)
    return elementwise.apply(name, *ready)


def wrapped(result: Any) -> Any:
    """What NumPy computes from a tensor and hands back to PyTorch, which takes bools as uint8."""
    if isinstance(result, tuple):
        return tuple(map(wrapped, result))
    is_bool = isinstance(result, Tensor) and result.dtype.kind == "b"
    # From a GPU, NumPy cannot take the tensor at all.
    return (
        operands.converted(result, as_dtype("uint8"))
        if is_bool and operands.is_on_cpu()
        else result
    )


def _with_numpy(name: str, given: Sequence[Any]) -> Any:
    """PyTorch leaves an operation with one of NumPy's arrays to NumPy."""
    if name == "not_equal" and operands.is_on_cpu():
        raise KilnTypeError(
            "in PyTorch, != between a tensor and one of NumPy's arrays is just True; "
            "write kiln.not_equal(a, b)"
        )
    if name == "pow":
        checks.require_natural_power(*given)
    result = products.matmul(*given) if name == "matmul" else elementwise.apply(name, *given)
    is_wrapped = name not in operands.COMPARISONS and not is_numpy_array(given[0])
    return wrapped(result) if is_wrapped else result


def matmul(a: Any, b: Any, is_autocast: bool = True) -> Any:
    a, b = (values.tensor("matmul", x) for x in (a, b))
    lowered = [x.dtype.kind == "f" and x.dtype is not float64 for x in (a, b)]
    if is_autocast and all(lowered) and _autocast_setting("is_autocast_enabled"):
        dtype = as_dtype(_autocast_setting("get_autocast_dtype"))
        a, b = (operands.converted(x, dtype) for x in (a, b))
    if a.dtype is not b.dtype or a.dtype.kind == "b":
        refuse_types("matmul", a, b)
    return products.matmul(a, b)


def multi_dot(tensors: Sequence[Any]) -> Any:
    # Of two equal orders for three factors, PyTorch takes the one that NumPy does not.
    return products.chain("multi_dot", tensors, matmul, from_left=len(tensors) == 3)


def einsum(equation: Any, *given: Any) -> Any:
    tensors = [values.tensor("einsum", x) for x in given]
    # PyTorch's types depend on which of its steps are products, and which are sums.
    if any(x.dtype is not tensors[0].dtype or x.dtype.kind != "f" for x in tensors):
        refuse_types("einsum", *tensors)
    if _autocast_setting("is_autocast_enabled"):
        raise KilnTypeError("einsum: torch.autocast may change the type of this operation; use @")
    return products.einsum(equation, *tensors, optimize=True)


def store(name: str, target: Tensor, result: Tensor) -> Tensor:
    """The end of an operation in place, which may narrow the result but not change its kind."""
    if _kind(result) <= _kind(target):
        result = operands.converted(result, target.dtype)
    indexing.store_result(name, target, result)
    return target
