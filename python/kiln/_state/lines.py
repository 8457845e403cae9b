"""Notes which lines run. Other code, such as a `print` on another branch, needs no guard."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from kiln._bytecode import Chain, Line, source_line
from kiln._errors import KilnTypeError
from kiln._language.graph import Traced
from kiln._stand_ins import replaces
from kiln._state.reach import Reach
from kiln._tree import Tree

# Watching slows a trace by about half, and pays only where it can spare each call some guards.
_FEW_READINGS = 24


def _holds_traced(value: object) -> bool:
    is_plain = type(value) in (tuple, list, dict)
    leaves = Tree([("", value)]).leaves if is_plain else [value]
    return any(issubclass(type(leaf), Traced) for leaf in leaves)


class Lines:
    def __init__(self, reach: Reach) -> None:
        is_worthwhile = reach.unknown or len(reach.readings.all) > _FEW_READINGS
        # With the line None for each function that was entered. None if it is not known.
        self.ran: set[Line] | None = set() if is_worthwhile else None
        self._codes = reach.codes
        self._type_calls = collections.defaultdict[Line, list[Chain]](list)
        for chain in reach.type_calls:
            self._type_calls[chain.line].append(chain)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        outer, enter = sys.gettrace(), self._enter
        if outer is not None:  # a debugger or a coverage tool, which is to see the function
            self.ran = None
        if self.ran is None and not self._type_calls:
            yield
            return
        sys.settrace(enter)
        try:
            yield
        finally:
            if sys.gettrace() is enter:
                sys.settrace(outer)
            else:
                self.ran = None

    def _enter(self, frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_code not in self._codes:
            return None
        last: Line = frame.f_code, None

        def step(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal last
            line = frame.f_code, frame.f_lineno
            # The line that has just run counts too, since it may have bound the variable itself.
            for chain in (*self._type_calls.get(last, ()), *self._type_calls.get(line, ())):
                self._check_type_call(chain, frame)
            if self.ran is not None:
                self.ran |= {last, line}
            last = line
            return step

        return step

    def _check_type_call(self, chain: Chain, frame: FrameType) -> None:
        """No object can hide its class from `type`, so only a stand-in gives the right answer."""
        if replaces(frame, chain):
            return
        variables = frame.f_locals
        names = [chain.argument] if chain.argument else variables
        if any(_holds_traced(variables.get(name)) for name in names):
            # Making it is enough to end the trace. Raising it here would also end the watch.
            KilnTypeError(
                "type() would see a traced value here, and not what it stands for; write "
                "isinstance(x, ...) or x.__class__"
                + source_line(frame.f_code.co_filename, chain.line[1] or 0)
            )
