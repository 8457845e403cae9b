"""What a traced function returns, and how each call makes that of the compiled one's results."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections.abc import Sequence
from typing import Any

from kiln._core import Build
from kiln._errors import KilnTypeError
from kiln._language import values
from kiln._language.dtypes import DType
from kiln._language.graph import Graph
from kiln._language.scalars import Symbolic
from kiln._language.tensor import Tensor
from kiln._tree import Step

Shape = tuple[int | str, ...]  # a symbolic size is its text


@dataclasses.dataclass(frozen=True)
class Output:
    """A result of the compiled function."""

    index: int


@dataclasses.dataclass(frozen=True)
class Input:
    """A parameter that was returned itself."""

    index: int


@dataclasses.dataclass(frozen=True)
class Constant:
    value: object


Result = Output | Input | Constant


def _is_plain(value: object) -> bool:
    """Whether a result can be handed out at every call: it cannot change or hide a traced value."""
    plain = (numbers.Number, str, bytes, range, enum.Enum, type, DType)
    return value is None or isinstance(value, plain) or type(value).__module__.startswith("numpy")


def shape_of(tensor: Tensor) -> Shape:
    sizes: tuple[Any, ...] = tensor.shape
    return tuple(size if type(size) is int else str(size._scalar) for size in sizes)


class Results:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.positions: dict[values.Operand, int] = {}
        self.types: dict[int, tuple[str, Shape]] = {}

    def add(self, leaves: Sequence[tuple[str, object]]) -> list[Result]:
        """Takes all that the function gives back, each with its path."""
        return [self._add(place, *named) for place, named in enumerate(leaves)]

    def _add(self, place: int, path: str, leaf: object) -> Result:
        if isinstance(leaf, Symbolic):
            operand = values.operand("return", leaf)
        elif isinstance(leaf, Tensor) or self._graph.is_array(leaf):
            tensor = values.tensor("return", leaf)
            self.types[place] = tensor.dtype.name, shape_of(tensor)
            if tensor._storage.parameter is not None and tensor._is_whole():
                return Input(tensor._storage.parameter)
            operand = tensor._id
        elif isinstance(leaf, str) and "<traced " in leaf:
            raise KilnTypeError(
                f"return: the text {leaf!r} needs elements, which are not known while tracing; "
                "return the tensor, and format it outside the jit function"
            )
        elif _is_plain(leaf):
            return Constant(leaf)
        else:
            raise KilnTypeError(
                f"return: {path} is a {type(leaf).__name__}; a function may return arrays, "
                "numbers, strings and None, alone or in tuples, lists and dicts"
            )
        return Output(self.positions.setdefault(operand, len(self.positions)))


def step_of(result: Result) -> Step:
    if isinstance(result, Output):
        return Build.RESULT, result.index, None
    if isinstance(result, Input):
        return Build.ARGUMENT, result.index, None
    return Build.CONSTANT, 0, result.value
