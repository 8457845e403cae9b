"""The table that says how each of ATen's operations is built from Kiln's.

A rule takes a `Lowering` and the node's arguments, and returns the number of a tensor, or a
sequence of them. It need not mind the result's strides, nor broadcast or convert it at the end.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from kiln import _core
from kiln._base.torch_compat import OpOverload, has_kernel, schema_of
from kiln._errors import KilnValueError
from kiln._torch.fx.symbols import Symbols
from kiln._torch.fx.values import (
    DTYPES,
    FLOAT8,
    HALVES,
    Number,
    Operand,
    Size,
    Tensor,
    UnsupportedError,
    holds,
    limits_of,
)
from kiln._torch.rules.casts import convert

_Function = TypeVar("_Function", bound=Callable[..., Any])

MEAN = 1  # among ATen's reductions of a loss


@dataclasses.dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    is_view: bool  # the results share the memory of the first argument
    applies: Callable[[torch.fx.Node], bool] | None = None  # if not, the node has no rule at all
    gives_first: bool = False  # of its results; it applies only if nothing uses the others
    pays: Callable[[torch.fx.Node], bool] | None = None  # if not, ATen is faster


RULES: dict[OpOverload, Rule] = {}


def overloads(names: str) -> list[OpOverload]:
    """The operators that names such as "add.Tensor prims::rev sum" stand for.

    A bare name means its overloads that write no argument.

    Names that this version of PyTorch lacks are left out.
    """
    found = []
    for name in names.split():
        namespace, _, rest = name.rpartition("::")
        base, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
        for each in packet.overloads() if packet is not None else ():
            op = getattr(packet, each)
            if each == overload or (not overload and _is_functional(op)):
                found.append(op)
    return found


def _is_functional(op: OpOverload) -> bool:
    # The others belong to TorchScript.
    return not schema_of(op).is_mutable and has_kernel(op.name())


def rule(
    names: str,
    *,
    is_view: bool = False,
    applies: Callable[[torch.fx.Node], bool] | None = None,
    gives_first: bool = False,
    pays: Callable[[torch.fx.Node], bool] | None = None,
) -> Callable[[_Function], _Function]:
    def register(lower: _Function) -> _Function:
        RULES.update(
            dict.fromkeys(overloads(names), Rule(lower, is_view, applies, gives_first, pays))
        )
        return lower

    return register


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


class Draws(Protocol):
    """What the rule for a random operator needs to know and do beyond its node."""

    def reserve(self, words: Size) -> int:
        """The tensor of the generator's seed and offset. The generator then skips so many words."""

    def has_aligned_base(self) -> bool:
        """Whether the storage of the first argument starts at a multiple of 16 bytes in eager."""

    def has_general_form(self) -> bool:
        """Whether a call that breaks an assumption runs a second compilation, and not ATen."""

    def has_neighbours(self) -> bool:
        """Whether a kernel may use the result."""


@dataclasses.dataclass(frozen=True)
class Lowering:
    """What a rule works with. `result` is PyTorch's description of the node's result."""

    builder: _core.TorchBuilder
    symbols: Symbols
    result: Any
    replays: bool  # so launches cost the host nothing, and memory is kept anyway
    draws: Draws
    stands_alone: bool = False  # the function may run where PyTorch's libraries are not
    node: torch.fx.Node | None = None  # for a rule that depends on how its results are used

    @property
    def first(self) -> torch.Tensor:
        return self.result if isinstance(self.result, torch.Tensor) else self.result[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    @property
    def shape(self) -> list[Size]:
        return self.symbols.sizes(self.first.shape)

    def shape_of(self, x: Tensor) -> list[Size]:
        return list(self.builder.shape(x.id))

    def size(self, size: int | Number) -> Size:
        return size.scalar if isinstance(size, Number) else size

    def assume(self, condition: _core.Scalar, what: str) -> None:
        """Makes the kernels rely on a condition. ATen runs the calls for which it does not hold."""
        try:
            self.builder.require(condition, f"expected {what}")
        except KilnValueError:
            raise UnsupportedError(f"it needs {what}") from None

    def scalar(self, value: object, dtype: torch.dtype, *, wraps: bool = False) -> _core.Scalar:
        """`wraps` says that eager converts the number as it would a tensor, whatever its value."""
        builder = self.builder
        if dtype in FLOAT8:
            require(isinstance(value, int | float) and holds(dtype, value), "its number as float8")
            return builder.cast(self.scalar(value, torch.float32), DTYPES[dtype])
        if isinstance(value, Number):
            scalar = value.scalar
            if not wraps:
                self._assume_in_range(value, dtype)
        elif isinstance(value, int | float):
            fits = holds(torch.float64 if wraps else dtype, value)
            require(fits, "a number outside the type")
            scalar = builder.constant(value)
        else:
            raise UnsupportedError(f"the scalar {value!r}")
        return builder.cast(builder.cast(scalar, DTYPES[working_type(dtype)]), DTYPES[dtype])

    def _assume_in_range(self, number: Number, dtype: torch.dtype) -> None:
        if number.kind is bool or dtype in (torch.bool, torch.float64):
            return
        low, high = limits_of(dtype)
        if number.kind is int and low <= -(2**63):
            return
        builder, compute = self.builder, self.builder.compute
        value = builder.cast(number.scalar, "float64")
        least, greatest, infinity = (builder.constant(float(x)) for x in (low, high, math.inf))
        sides = [compute("less_equal", pair) for pair in ([least, value], [value, greatest])]
        within = compute("and", sides)
        if dtype.is_floating_point:
            is_finite = compute("less", [compute("abs", [value]), infinity])
            within = compute("or", [within, compute("not", [is_finite])])
        self.assume(within, f"a number that {DTYPES[dtype]} holds without overflow")

    def tensor(self, x: Tensor, dtype: torch.dtype) -> int:
        return x.id if x.dtype == dtype else self.cast(x.id, dtype)

    def operand(self, value: object, dtype: torch.dtype, *, wraps: bool = False) -> Operand:
        if isinstance(value, Tensor):
            return self.tensor(value, dtype)
        return self.scalar(value, dtype, wraps=wraps)

    def cast(self, operand: Operand, dtype: torch.dtype) -> int:
        if isinstance(operand, int):
            return convert(self.builder, operand, dtype, self.first.device)
        return self.builder.astype(operand, DTYPES[dtype])

    def apply(self, name: str, *operands: Operand) -> int:
        return self.builder.apply(name, operands)

    def apply_as(self, dtype: torch.dtype, name: str, *values: object) -> int:
        return self.builder.apply(name, [self.operand(value, dtype) for value in values])

    def reshape(self, x: int, shape: Sequence[Size]) -> int:
        return self.builder.read(x, self.builder.reshaped(self.builder.whole(x), shape))

    def reshape_like(self, x: int, fake: torch.Tensor) -> int:
        return self.reshape(x, self.symbols.sizes(fake.shape))


def axis_of(x: Tensor, dim: object) -> int:
    if not isinstance(dim, int):
        raise UnsupportedError("an axis that changes from call to call")
    return dim % max(x.rank, 1)


def axes_of(x: Tensor, dims: object) -> list[int]:
    """The axes that `dims` names. None and [] mean all, and a tensor of rank 0 has none."""
    if x.rank == 0 or dims is None or dims in ([], ()):
        return list(range(x.rank))
    return [axis_of(x, dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
