"""Guards of the arrays that a function can reach, for what was computed from them while tracing."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

from kiln._language.captures import checksum_of
from kiln._language.graph import is_numpy
from kiln._trace import Trace

# `read(*arguments)` must be the object `expected`, or an equal int, float, string or bytes.
Guard = tuple[Callable[..., object], tuple[object, ...], object]


def stays_equal(read: Callable[..., object], *arguments: object) -> Guard:
    """For a value that is new at each read, such as a shape. Checking it runs no Python code."""
    readings = itertools.starmap(read, itertools.repeat(arguments))
    return next, (map(operator.eq, readings, itertools.repeat(read(*arguments))),), True


def _same_memory(array: Any, capture: Any) -> bool:
    if array is capture:
        return True
    if is_numpy(array, "ndarray") and is_numpy(capture, "ndarray"):
        return bool(sys.modules["numpy"].may_share_memory(array, capture))
    return getattr(capture, "_base", None) is array


@dataclasses.dataclass
class ReachedArray:
    """Made before the trace."""

    path: str
    array: Any
    # `Chain.consumer` of each use of the real array; empty outside the traced function's own code.
    uses: list[range] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._checksum = checksum_of(self.array)

    def was_changed(self) -> bool:
        return checksum_of(self.array) != self._checksum

    def is_only_traced(self, traced: Trace, code: object) -> bool:
        """Whether every use gave it straight to a traced operation, which reads it at each call."""
        offsets = [
            offset
            for capture, places in zip(traced.captures, traced.capture_places, strict=True)
            if _same_memory(self.array, capture)
            for place, offset in places
            if place is code
        ]
        return all(any(offset in use for offset in offsets) for use in self.uses)

    def identity_guards(self, traced: Trace) -> list[Guard]:
        """A view outlives `x.data = y` and `x.shape = s`. Calls check a captured array itself."""
        array = self.array
        if any(array is capture for capture in traced.captures):
            return []
        if hasattr(array, "data_ptr"):
            return [(array.data_ptr, (), array.data_ptr())]
        if is_numpy(array, "ndarray"):
            return [stays_equal(operator.attrgetter("shape", "dtype"), array)]
        return []

    def contents_guards(self) -> list[Guard]:
        """They hold while the elements stay the same, as far as the array's library can tell."""
        array = self.array
        if hasattr(array, "is_inference"):
            return [] if array.is_inference() else [(getattr, (array, "_version"), array._version)]
        if not is_numpy(array, "ndarray"):
            return []
        plain = sys.modules["numpy"].asarray(array)
        if not plain.flags.forc or plain.dtype.hasobject:
            return [(plain.tobytes, (), plain.tobytes())]
        memory = memoryview(plain.ravel("K").view("uint8"))
        return [(operator.eq, (bytearray(memory), memory), True)]  # which copies nothing
