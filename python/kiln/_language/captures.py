"""Arrays that a function uses without being given them. They become hidden parameters."""

from __future__ import annotations

import dataclasses
import gc
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

from kiln._bytecode import Place, line_of
from kiln._errors import KilnTypeError, KilnValueError

# Larger arrays are weights, not scratch space, and reading them twice would slow every trace.
_MOST_BYTES_WATCHED = 1 << 22


def checksum_of(array: Any) -> int | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(array, numpy.ndarray) or array.nbytes > _MOST_BYTES_WATCHED:
        return None
    return zlib.crc32(array.tobytes())


def _references(holder: Any, attribute: str) -> int:
    return sys.getrefcount(getattr(holder, attribute))


@dataclasses.dataclass
class Capture:
    array: Any
    id: int
    checksum: int | None
    updated: bool = False  # by the function, whose updates go to a copy
    places: list[Place] = dataclasses.field(default_factory=list)

    def is_shared(self) -> bool:
        """Whether anything but this trace can reach the array's memory."""
        alone = _references(types.SimpleNamespace(only=object()), "only")
        if _references(self, "array") > alone:
            return True
        has_base = getattr(self.array, "base", None) is not None
        return has_base and _references(self.array, "base") > alone

    def check(self) -> None:
        described = f"the array of shape {tuple(self.array.shape)} that the function captures"
        line = line_of(self.places[0]) if self.places else ""
        if checksum_of(self.array) != self.checksum:
            raise KilnValueError(
                f"NumPy changed {described} after a traced operation used it. Kiln reads it only "
                "when the compiled function runs: give each operation its own copy, or start "
                f"from a traced tensor such as kiln.zeros(...){line}"
            )
        if self.updated and self.is_shared():
            gc.collect()
            if self.is_shared():
                raise KilnTypeError(f"cannot write into {described}; pass it as an argument{line}")


class Captures:
    def __init__(self) -> None:
        self._by_identity: dict[int, Capture] = {}
        self.is_outside: Callable[[object], bool] = lambda array: False
        self.read: list[object] = []

    def __len__(self) -> int:
        return len(self._by_identity)

    def find(self, array: object) -> Capture | None:
        return self._by_identity.get(id(array))

    def add(self, array: object, tensor: int) -> Capture:
        return self._by_identity.setdefault(id(array), Capture(array, tensor, checksum_of(array)))

    def outlives(self, array: object) -> bool:
        """Whether its memory was there before the trace, and so belongs to the surroundings."""
        return self.is_outside(array)

    def note_read(self, array: object) -> None:
        """Another library has seen its elements, and may have computed from them."""
        self.read.append(array)

    def places(self) -> list[list[Place]]:
        return [capture.places for capture in self._by_identity.values()]

    def finish(self) -> list[object]:
        """Hands the arrays over: a traced value that lingers must not keep them alive."""
        arrays = []
        for capture in self._by_identity.values():
            capture.check()
            arrays.append(capture.array)
            capture.array = None
        return arrays
