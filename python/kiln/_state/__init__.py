"""The state around a jit function: what a trace may depend on, and whether it can be kept.

`Reach` finds all that the function can get hold of. If that is on the list of allowed.py and the
run changed none of it, the trace serves later calls for as long as the guards hold. Otherwise it
serves this call alone.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kiln import _core
from kiln._core import Check, Read
from kiln._errors import KilnTypeError
from kiln._language import ambient
from kiln._language.graph import Graph
from kiln._language.spec import library_of
from kiln._state.kept import Kept
from kiln._state.lines import Lines
from kiln._state.memory import Span, span_of
from kiln._state.reach import Reach, Use
from kiln._state.readings import Guards, Reading
from kiln._trace import Trace

if TYPE_CHECKING:
    from kiln._state.tensors import TensorWatch

__all__ = ["Guards", "Kept", "Surroundings"]

# Reading this much at each call takes about a millisecond, which is worth a warning.
_MOST_BYTES_READ_QUIETLY = 1 << 24


def _library(reading: Reading) -> str:
    return library_of(type(reading.value))


def _bytes_of(reading: Reading) -> int:
    start, stop = span_of(reading.value)
    return int(getattr(reading.value, "nbytes", stop - start))


def _identities(captured: tuple[object, ...], passed: tuple[object, ...]) -> tuple[int, ...]:
    """For each array that was passed, the first one that it is."""
    first: dict[int, int] = {}
    places = [first.setdefault(id(x), at) for at, x in enumerate((*captured, *passed))]
    return tuple(places[len(captured) :])


def _overlaps(spans: list[Span], written: list[int], passed: tuple[object, ...]) -> bool:
    return any(span.meets(own) for own in (span_of(passed[at]) for at in written) for span in spans)


class Surroundings:
    """Of one call, made before the function runs.

    `objects` are those of the call's key, `parameters` names those that are whole arguments, and
    `passed` are its arrays.
    """

    def __init__(
        self,
        function: object,
        objects: Sequence[object],
        parameters: Mapping[int, str],
        passed: tuple[object, ...],
    ) -> None:
        self._find = functools.partial(Reach, function, objects, parameters)
        self._code = getattr(getattr(function, "__func__", function), "__code__", None)
        self._objects, self._passed = objects, passed
        self._possible = self.reach = self._find()  # later, `reach` leaves out what did not run
        self._lines = Lines(self.reach)
        self._tensors: TensorWatch | None = None
        settings = ambient.read_all().values() if self.reach.uses_torch else ()
        self._torch_settings = [each for each in settings if each.description.startswith("torch")]
        self._digests = {
            array: _core.digest(True, array.value)
            for array, uses in self.reach.arrays.items()
            if uses and _library(array) not in ("torch", "jax")
        }
        captured = tuple(array.value for array in self.reach.arrays)
        # For each array that was passed, the first such one that it is, if the function asks.
        self.first_places = list(range(len(passed)))
        if self.reach.compares_arrays:
            self.first_places = [at - len(captured) for at in _identities(captured, passed)]
        if any(at < 0 for at in self.first_places):
            raise KilnTypeError(
                "an argument is also an array that the function captures, and the function "
                "compares arrays with `is` or id(); pass both as arguments"
            )

    @contextlib.contextmanager
    def watched(self, graph: Graph, traces_tensors: bool) -> Iterator[None]:
        """The function runs inside."""
        reach = self._possible
        graph.captures.may_change_on_gpus = bool(reach.unknown) or any(
            _library(array) == "cupy" and Use() in uses for array, uses in reach.arrays.items()
        )
        with contextlib.ExitStack() as stack:
            if reach.uses_torch:
                from kiln._state.tensors import TensorWatch

                tensors = [array.value for array in reach.arrays if _library(array) == "torch"]
                self._tensors = stack.enter_context(TensorWatch(tensors, traces_tensors))
            stack.enter_context(self._lines.watched())
            yield

    def _changed(self) -> list[Reading]:
        readings = self._possible.readings
        return [readings.all[at] for at in readings.guards.native.failures(self._objects, ())]

    def kept(self) -> Kept:
        return Kept(self._possible, self._changed())

    def obstacle(self) -> str | None:
        """Why the last run can stand for no other, and must not be repeated either."""
        changed = self._changed() or [
            array for array, was in self._digests.items() if _core.digest(True, array.value) != was
        ]
        if changed:
            return f"it changes {', '.join(dict.fromkeys(each.path for each in changed[:8]))}"
        if self._tensors is not None and self._tensors.effect:
            return f"it {self._tensors.effect}"
        self.reach = self._possible
        if self.reach.unknown and self.reach.is_whole and self._lines.ran is not None:
            self.reach = self._find(self._lines.ran)
        if self.reach.unknown:
            return f"it uses {self.reach.unknown[0]}, whose state Kiln cannot guard"
        return None

    def has_arrays_of(self, *libraries: str) -> bool:
        return any(_library(array) in libraries for array in self._possible.arrays)

    def owns(self, array: object) -> bool:
        """Whether its memory was there before the function ran."""
        span = span_of(array)
        return any(array is x.value or span.meets(span_of(x.value)) for x in self._possible.arrays)

    def computed_from(self, traced: Trace, hidden: frozenset[str]) -> list[Reading]:
        """The arrays whose elements the trace may hold, because their own library used them.

        Traced tensors took the place of the arrays in the variables `hidden`.
        """
        places = {
            id(capture): [offset for code, offset in uses if code is self._code]
            for capture, uses in zip(traced.captures, traced.capture_places, strict=True)
        }
        views = self._views(traced)

        def is_only_traced(array: Reading, uses: list[Use]) -> bool:
            library = _library(array)
            if library == "torch":
                return self._tensors is None or not self._tensors.has_read(array.value)
            if library in ("kiln", "jax"):  # JAX's arrays never change
                return not any(array.value is read for read in traced.read_arrays)
            sharing = [array.value, *self._sharing(array, views)]
            offsets = [offset for each in sharing for offset in places.get(id(each), ())]
            return all(
                use.variable in hidden or any(offset in use.consumer for offset in offsets)
                for use in uses
            )

        return [each for each, uses in self.reach.arrays.items() if not is_only_traced(each, uses)]

    def _views(self, traced: Trace) -> list[tuple[object, Span]]:
        reached = {id(array.value) for array in self.reach.arrays}
        return [(each, span_of(each)) for each in traced.captures if id(each) not in reached]

    def _sharing(self, array: Reading, views: list[tuple[object, Span]]) -> list[object]:
        own = span_of(array.value) if views else Span(0, 0)
        return [view for view, span in views if own.meets(span)]

    def check_writes(self, computed_from: list[Reading], written: list[int]) -> None:
        """What was computed from an array while tracing has missed the writes of that call."""
        for array in computed_from if written else ():
            if _overlaps([span_of(array.value)], written, self._passed):
                raise KilnTypeError(
                    f"the function writes into an argument that shares memory with {array.path}, "
                    f"and computes from {array.path} apart from traced values; pass it as an "
                    "argument too, or put it through kiln.asarray"
                )

    def guards(
        self, traced: Trace, computed_from: list[Reading], written: list[int]
    ) -> Guards | str:
        """For a run with no obstacle. A string says why it cannot be guarded all the same."""
        readings = self.reach.readings
        captured, views = {id(capture) for capture in traced.captures}, self._views(traced)
        for array in self.reach.arrays:
            if array in computed_from:
                if self._guard_array(array, elements=True) is None:
                    return f"it computes from {array.path}, whose elements Kiln cannot compare"
            # A call checks the layout of a captured array itself, but not that a view is its own.
            elif id(array.value) not in captured or self._sharing(array, views):
                self._guard_array(array, elements=False)
        self._warn_of_cost(computed_from)
        settings = traced.settings
        if self._tensors is not None and self._tensors.has_computed:
            settings = [*settings, *self._torch_settings]
        for each in settings:
            call = (each.read, *each.arguments)
            readings.add(each.description, Read.CALL, None, call, each.expected, Check.EQUAL)
        if self.reach.compares_arrays or (written and computed_from):
            passed = readings.add(
                "the arguments", Read.ARRAYS, None, None, self._passed, Check.TYPE
            )
            if self.reach.compares_arrays:
                arrays = tuple(array.value for array in self.reach.arrays)
                readings.call("which arguments are one array", passed, _identities, arrays)
            if written and computed_from:
                spans = [span_of(array.value) for array in computed_from]
                readings.call("which arrays overlap", passed, _overlaps, spans, written)
        return readings.guards

    def _warn_of_cost(self, compared: list[Reading]) -> None:
        if (total := sum(map(_bytes_of, compared))) > _MOST_BYTES_READ_QUIETLY:
            largest = max(compared, key=_bytes_of)
            warnings.warn(
                f"kiln: each call reads {total >> 20} MiB of arrays such as {largest.path}, since "
                "their library may have computed from them while the function was traced; pass "
                "them as arguments",
                RuntimeWarning,
                stacklevel=5,
            )

    def _guard_array(self, array: Reading, elements: bool) -> Any:
        """Guards its layout, and returns its digest."""
        readings, path = self.reach.readings, f"the data of {array.path}"
        library = _library(array)
        if library == "jax":
            return None
        if library == "torch":
            if self._tensors is None or not self._tensors.has_touched(array.value):
                return None
            if readings.member(array, "requires_grad").value:
                torch = sys.modules["torch"]
                if readings.call("grad mode", None, torch.is_grad_enabled).value:
                    detach = (torch.Tensor.detach,)
                    array = readings.add(
                        path, Read.CALL, array, detach, array.value.detach(), Check.TYPE
                    )
        return readings.call(path, array, _core.digest, elements).value
