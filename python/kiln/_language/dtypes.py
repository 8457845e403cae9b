"""Element types."""

from __future__ import annotations

import builtins
import dataclasses
import math
import sys
from typing import Any

from kiln import _core
from kiln._base import libraries
from kiln._errors import KilnAttributeError, KilnTypeError


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. It equals the same type of NumPy or PyTorch, and NumPy accepts it as one."""

    name: str
    kind: str  # NumPy's letter
    itemsize: int

    @property
    def dtype(self) -> Any:
        # NumPy asks for this attribute of whatever it is given as a dtype.
        return libraries.numpy_dtype(self.name)

    def __getattr__(self, name: str) -> Any:
        if name in ("type", "char", "str", "num"):
            return getattr(self.dtype, name)
        raise KilnAttributeError(f"{self!r} has no attribute {name!r}")

    def __eq__(self, other: object) -> builtins.bool:
        return _name_of(other) == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, ...]:
        return as_dtype, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"kiln.{self.name}"


_BY_NAME = {name: DType(name, *row[:2]) for name, row in _core.ELEMENT_TYPES.items()}

bool = _BY_NAME["bool"]
int8 = _BY_NAME["int8"]
int16 = _BY_NAME["int16"]
int32 = _BY_NAME["int32"]
int64 = _BY_NAME["int64"]
uint8 = _BY_NAME["uint8"]
uint16 = _BY_NAME["uint16"]
uint32 = _BY_NAME["uint32"]
uint64 = _BY_NAME["uint64"]
float16 = _BY_NAME["float16"]
bfloat16 = _BY_NAME["bfloat16"]
float32 = _BY_NAME["float32"]
float64 = _BY_NAME["float64"]
float8_e4m3fn = _BY_NAME["float8_e4m3fn"]
float8_e5m2 = _BY_NAME["float8_e5m2"]


def is_float8(dtype: DType) -> builtins.bool:
    """Whether it is only stored and converted."""
    return dtype.kind == "f" and dtype.itemsize == 1


def refuse_float8(name: str, *operands: object) -> None:
    """For a function that would otherwise compute in a wider type than its library does."""
    for dtype in (getattr(x, "_dtype", None) for x in operands):
        if isinstance(dtype, DType) and is_float8(dtype):
            raise KilnTypeError(f"{name} does not take {dtype}; convert it to a wider float first")


def _name_of(value: object) -> str | None:
    if isinstance(value, DType):
        return value.name
    if isinstance(value, str) and value in _BY_NAME:
        return value
    if value is builtins.bool or value is int or value is float:
        return {builtins.bool: "bool", int: "int64", float: "float64"}[value]
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, str | type | numpy.dtype):
        return None
    try:
        converted = numpy.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        return None
    return str(converted.name) if converted.isnative else None


def as_dtype(value: object) -> DType:
    """The type that a name, a Python type or another library's dtype stands for."""
    dtype = _BY_NAME.get(_name_of(value) or "")
    if dtype is None:
        raise KilnTypeError(f"{value!r} is not an element type; Kiln has {', '.join(_BY_NAME)}")
    return dtype


def dtype_of(value: object) -> DType:
    """Of an array or a type."""
    if own := getattr(value, "_dtype", None):  # whatever library a traced tensor stands for
        return as_dtype(own)
    is_array = hasattr(value, "shape") and not isinstance(value, type)
    return as_dtype(getattr(value, "dtype", value) if is_array else value)


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclasses.dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: object, /) -> FloatInfo:
    """The limits of a floating type, or of a tensor's."""
    dtype = dtype_of(type)
    if dtype.kind != "f":
        raise KilnTypeError(f"finfo: {dtype} is not a floating type")
    _, _, exponent_bits, fraction_bits, most = _core.ELEMENT_TYPES[dtype.name]
    eps, least_normal = math.ldexp(1, -fraction_bits), math.ldexp(1, 2 - (1 << exponent_bits - 1))
    return FloatInfo(8 * dtype.itemsize, eps, most, -most, least_normal, dtype)


def iinfo(type: object, /) -> IntegerInfo:
    """The limits of an integer type, or of a tensor's."""
    dtype = dtype_of(type)
    if dtype.kind not in "iu":
        raise KilnTypeError(f"iinfo: {dtype} is not an integer type")
    bits = 8 * dtype.itemsize
    least = -(1 << (bits - 1)) if dtype.kind == "i" else 0
    return IntegerInfo(bits, least + (1 << bits) - 1, least, dtype)


def ends_of(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value."""
    if dtype.kind in "iu":
        return iinfo(dtype).min, iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}


def isdtype(dtype: object, kind: object) -> builtins.bool:
    """Whether a type is of one of the Array API's kinds, such as "real floating"."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str) and kind in _KINDS:
        return as_dtype(dtype).kind in _KINDS[kind]
    return as_dtype(dtype) is as_dtype(kind)
