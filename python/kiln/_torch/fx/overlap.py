"""Whether tensors share elements. Tracing takes it that what is written shares none."""

from __future__ import annotations

import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kiln import _core
from kiln._base.torch_compat import has_storage, is_traceable_wrapper_subclass
from kiln._torch.fx.inspection import overlaps

# The exact answer is NP-hard. Views made by slicing need a few steps, and this takes about 1 ms.
_MAX_WORK: Any = 10_000


class Region(NamedTuple):
    """Elements of `width` units each, in a memory that is counted in those units."""

    start: int
    shape: Sequence[int]
    strides: Sequence[int]
    width: int = 1

    @property
    def end(self) -> int:
        axes = zip(self.shape, self.strides, strict=True)
        return self.start + self.width + sum((size - 1) * stride for size, stride in axes)

    def may_meet(self, other: Region) -> bool:
        if 0 in self.shape or 0 in other.shape:
            return False
        if self.end <= other.start or other.end <= self.start:
            return False
        try:
            return bool(np.shares_memory(self._array(), other._array(), max_work=_MAX_WORK))
        except (np.exceptions.TooHardError, OverflowError, ValueError):
            return True

    def _array(self) -> Any:
        """Its addresses are only compared. NumPy takes none to be 0."""
        interface = {
            "version": 3,
            "data": (self.start + 1, True),
            "shape": tuple(self.shape),
            "strides": tuple(self.strides),
            "typestr": f"|V{self.width}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _in_memory(value: Any) -> Iterator[torch.Tensor]:
    """The tensors that hold the elements of an argument."""
    if is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from _in_memory(getattr(value, name))
    elif (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not value.is_nested
        and has_storage(value)
        and value.untyped_storage().device.type != "meta"
    ):
        yield value


def _region_of(tensor: torch.Tensor) -> Region:
    width = tensor.itemsize
    return Region(tensor.data_ptr(), tensor.shape, [x * width for x in tensor.stride()], width)


def _are_apart(arguments: Sequence[object], written: Collection[int]) -> bool:
    regions = []
    for place, argument in enumerate(arguments):
        for tensor in _in_memory(argument):
            if place in written and overlaps(tensor):
                return False
            regions.append((_region_of(tensor), place))
    unfinished: list[tuple[Region, int]] = []
    for region, place in sorted(regions, key=lambda pair: pair[0].start):
        unfinished = [pair for pair in unfinished if pair[0].end > region.start]
        for other, other_place in unfinished:
            matters = place != other_place and (place in written or other_place in written)
            if matters and region.may_meet(other):
                return False
        unfinished.append((region, place))
    return True


class Separation:
    """Tells at each call whether the written inputs share no element with any input."""

    def __init__(self, tensors: set[int], written: Collection[int]) -> None:
        """Takes places among the inputs."""
        self._written = frozenset(written)
        self._spans = _core.WrittenInputs(sorted(written), sorted(tensors - self._written))

    def holds(self, arguments: tuple[object, ...]) -> bool:
        return self._spans.surely_apart(arguments) or _are_apart(arguments, self._written)
