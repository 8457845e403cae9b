"""What each specialization of a jit function fixes, and what it leaves to run time."""

from __future__ import annotations

import dataclasses
import functools
import reprlib

from kiln import _core
from kiln._base.devices import CPU, Device, device_name
from kiln._base.tree import Tree
from kiln._core import Stride
from kiln._language.core.spec import (
    FloatParameter,
    IntParameter,
    Parameter,
    Symbol,
    TensorParameter,
)
from kiln._language.dtypes import as_dtype

# Axes in memory order, innermost first.
Layout = tuple[tuple[int, Stride], ...]


@dataclasses.dataclass(frozen=True)
class ArrayArgument:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    address: int
    array_type: type
    is_weak: bool

    def __str__(self) -> str:
        strides = "" if self.is_row_major() else f" with strides {self.strides}"
        return f"{self.dtype}{list(self.shape)}{strides} on {device_name(self.device)}"

    def is_row_major(self) -> bool:
        return self.layout() == tuple((i, Stride.DENSE) for i in reversed(range(len(self.shape))))

    def is_aligned(self) -> bool:
        item_bytes = as_dtype(self.dtype).itemsize
        return 0 in self.shape or self.address % (item_bytes if self.device == CPU else 16) == 0

    def layout(self) -> Layout:
        shape, strides = self.shape, self.strides
        axes = list(reversed(range(len(shape))))
        if 0 in shape:
            return tuple((axis, Stride.DENSE) for axis in axes)
        layout, dense = [], 1
        for axis in sorted(axes, key=lambda axis: (abs(strides[axis]), shape[axis] != 1)):
            if strides[axis] == 0:
                layout.append((axis, Stride.ZERO))
            elif strides[axis] == dense or shape[axis] == 1:
                layout.append((axis, Stride.DENSE))
                dense *= shape[axis]
            else:
                layout.append((axis, Stride.FREE))
                dense = strides[axis] * shape[axis]
        return tuple(layout)


@dataclasses.dataclass(frozen=True)
class ScalarArgument:
    name: str
    value: int | float
    dtype: str | None  # of one of NumPy's scalars
    bits: int

    def __str__(self) -> str:
        return f"{self.dtype}({self.value})" if self.dtype else repr(self.value)


def describe_array(array: object, name: str, subject: str) -> ArrayArgument:
    is_weak = getattr(array, "weak_type", None) is True
    return ArrayArgument(name, *_core.describe(array, subject), type(array), is_weak)


class Arguments:
    """The leaves of a call's arguments that are passed at run time, in their native order."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.passed: list[ArrayArgument | ScalarArgument] = []
        self.leaf_numbers: list[int] = []
        self.summary: dict[str, str] = {}
        for number, (path, leaf) in enumerate(zip(tree.paths, tree.leaves, strict=True)):
            kind, dtype, bits = _core.classify(leaf)
            if kind == "constant":
                self.summary[path] = reprlib.repr(leaf)
                continue
            if kind == "array":
                self.passed.append(describe_array(leaf, path, path))
            else:
                value = bits if kind == "int" else float(leaf)  # type: ignore[arg-type]
                self.passed.append(ScalarArgument(path, value, dtype, bits))
            self.leaf_numbers.append(number)
            self.summary[path] = str(self.passed[-1])
        self.arrays = {i: a for i, a in enumerate(self.passed) if isinstance(a, ArrayArgument)}
        self.given = tuple(tree.leaves[self.leaf_numbers[index]] for index in self.arrays)
        self.scalars = {i: a for i, a in enumerate(self.passed) if isinstance(a, ScalarArgument)}
        self.sizes = {
            (index, axis): size
            for index, array in self.arrays.items()
            for axis, size in enumerate(array.shape)
        }
        self.floats = frozenset(i for i, a in self.scalars.items() if isinstance(a.value, float))

    def layouts(self) -> dict[int, Layout]:
        return {index: array.layout() for index, array in self.arrays.items()}


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """What a specialization leaves symbolic. It assumes that everything else stays as it is."""

    sizes: frozenset[tuple[int, int]]  # the symbolic ones, by argument and axis
    scalars: frozenset[int]  # the symbolic ones
    layouts: dict[int, Layout]  # by argument
    exact: bool  # for these very strides, aligned data and no overlap

    def parameters(self, arguments: Arguments) -> list[Parameter]:
        declared: list[Parameter] = []
        for index, argument in enumerate(arguments.passed):
            if isinstance(argument, ArrayArgument):
                declared.append(self._tensor(index, argument))
            elif isinstance(argument.value, float):
                declared.append(FloatParameter(argument.name, argument.value))
            else:
                declared.append(IntParameter(argument.name, argument.value))
        return declared

    def _tensor(self, index: int, array: ArrayArgument) -> TensorParameter:
        declare = functools.partial(
            TensorParameter,
            array.name,
            array.dtype,
            array_type=array.array_type,
            device=array.device,
            is_weak=array.is_weak,
        )
        if self.exact:
            return declare(array.shape, array.strides)
        shape = tuple(
            Symbol(f"{array.name}.shape[{axis}]", size) if (index, axis) in self.sizes else size
            for axis, size in enumerate(array.shape)
        )
        if array.is_row_major():
            return declare(shape, None)
        strides: dict[int, int | Symbol | tuple[int | Symbol, ...]] = {}
        inside: tuple[int | Symbol, ...] = (1,)
        for axis, kind in self.layouts[index]:
            if kind == Stride.ZERO:
                strides[axis] = 0
                continue
            if kind == Stride.FREE:
                inside = (Symbol(f"{array.name}.strides[{axis}]", array.strides[axis]),)
            strides[axis] = inside[0] if len(inside) == 1 else inside
            inside = (*inside, shape[axis])
        ordered = tuple(strides[axis] for axis in range(len(shape)))
        return declare(shape, ordered)


class History:
    """The calls of one key that were traced. A key is a structure, types, ranks and constants."""

    def __init__(self, first: Arguments, dynamic: bool) -> None:
        self._first_sizes = first.sizes
        self._first_bits = {index: scalar.bits for index, scalar in first.scalars.items()}
        self._sizes = frozenset(first.sizes if dynamic else ())
        self._scalars = frozenset(first.scalars) if dynamic else first.floats

    def assume(self, arguments: Arguments, refused: bool) -> Assumptions:
        """`refused`: a specialization of the right sizes and layouts did not take the call."""
        changed = {at for at, size in arguments.sizes.items() if size != self._first_sizes[at]}
        if not changed <= self._sizes:
            # Freeing all sizes at the second surprise bounds the specializations at three.
            self._sizes = frozenset(arguments.sizes if self._sizes else changed)
        self._scalars |= {i for i, a in arguments.scalars.items() if a.bits != self._first_bits[i]}

        layouts = arguments.layouts()
        is_fixed = not self._sizes and self._scalars == arguments.floats
        is_aligned = all(array.is_aligned() for array in arguments.arrays.values())
        return Assumptions(
            self._sizes, self._scalars, layouts, is_fixed and is_aligned and not refused
        )


def differences(before: dict[str, str], now: dict[str, str], ignored: set[str]) -> list[str]:
    """How the summaries of two calls differ, for people."""
    return [
        f"{path} was {before.get(path, 'not given')} and is now {now.get(path, 'not given')}"
        for path in {**before, **now}
        if before.get(path) != now.get(path) and path not in ignored
    ]
