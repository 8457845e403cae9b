"""What the nodes of a graph stand for while it is translated. Constants stand for themselves."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from kiln import _core
from kiln._base.torch_compat import is_zero_tensor

Size = int | _core.Scalar
Operand = int | _core.Scalar  # there an int is a tensor's number

# A group norm needs one axis more than its operand has, and Kiln's limit is 16.
MAX_RANK = 15

DTYPES: dict[torch.dtype, str] = {getattr(torch, name): name for name in _core.ELEMENT_TYPES}
HALVES = (torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class UnsupportedError(Exception):
    """Kiln cannot express this use of an operation, which ATen will therefore run."""


@dataclasses.dataclass(eq=False)
class Tensor:
    """A tensor whose elements kernels can read. `fake` is PyTorch's description of it."""

    id: int
    fake: torch.Tensor
    base: Tensor | None = None  # if this is a view, the tensor that owns the memory
    computed: bool = False  # by a stage
    original: Opaque | None = None  # what ATen made, of which this may be an aligned copy

    @property
    def root(self) -> Tensor:
        return self.base or self

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype

    @property
    def rank(self) -> int:
        return int(self.fake.dim())


@dataclasses.dataclass(eq=False)
class Opaque:
    """An object that only ATen looks into."""

    id: int
    fake: Any = None


@dataclasses.dataclass(eq=False)
class HostScalar(Tensor):
    """A CPU tensor of rank 0 in a GPU's graph. Kernels get its value as an argument.

    The tensor itself is made, by running `node` in ATen, only if something needs it.
    """

    node: torch.fx.Node | None = None
    real: Opaque | None = None


@dataclasses.dataclass(eq=False)
class Number:
    """A Python number that is known only at run time."""

    scalar: _core.Scalar
    kind: type
    measured: bool = False  # read from a tensor, so that PyTorch's assumptions need checking


def is_plain(fake: object) -> bool:
    """Whether `fake` is a tensor that Kiln could hold if it were on the right device."""
    return (
        isinstance(fake, torch.Tensor)
        and fake.dtype in DTYPES
        and fake.layout == torch.strided
        and not (fake.is_nested or fake.is_neg() or is_zero_tensor(fake))
        and fake.dim() <= MAX_RANK
    )


def limits_of(dtype: torch.dtype) -> tuple[float, float]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max


def is_rounded(dtype: torch.dtype, number: object) -> bool:
    """Whether it may have another value in a 16-bit type than in float32."""
    if dtype not in HALVES:
        return False
    if not isinstance(number, int | float):
        return True
    info, (fraction, _) = torch.finfo(dtype), math.frexp(number)
    return bool(number) and (abs(number) < info.tiny or fraction * 2 % info.eps != 0)


def holds(dtype: torch.dtype, number: float) -> bool:
    """Whether it is in the type's range. Eager refuses, wraps or ignores a number that is not."""
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        return False
    if dtype == torch.bool or (dtype.is_floating_point and not math.isfinite(number)):
        return dtype != torch.float8_e4m3fn or math.isnan(number)
    low, high = limits_of(dtype)
    return low <= number <= high


def is_empty(fake: torch.Tensor) -> bool:
    """Whether it has no elements in every call."""
    return any(type(size) is int and size == 0 for size in fake.shape)
