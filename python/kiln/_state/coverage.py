"""Notes which code runs. Other code, such as a `print` on another branch, needs no guard."""

from __future__ import annotations

import bisect
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from kiln._bytecode import Block, Chain, scan, source_line
from kiln._errors import KilnTypeError
from kiln._language.graph import Traced
from kiln._stand_ins import replaces
from kiln._state.reach import Reach
from kiln._tree import Tree

# Watching slows a trace by about half, and pays only where it can spare each call some guards.
_FEW_READINGS = 24

_ADVICE = {"type": "write isinstance(x, ...) or x.__class__", "id": "compare with `is`"}


def _holds_traced(value: object) -> bool:
    is_plain = type(value) in (tuple, list, dict)
    leaves = Tree([("", value)]).leaves if is_plain else [value]
    return any(issubclass(type(leaf), Traced) for leaf in leaves)


def _check_exposure(chain: Chain, builtin: str, frame: FrameType) -> None:
    """No object can hide from `type` or `id`, so only a stand-in could give the right answer."""
    if replaces(frame, chain):
        return
    variables = frame.f_locals
    names = variables if chain.argument is None else [chain.argument]
    if any(_holds_traced(variables.get(name)) for name in names):
        # Making it is enough to end the trace. Raising it here would also end the watch.
        KilnTypeError(
            f"{builtin}() would see a traced value here, and not what it stands for; "
            + _ADVICE[builtin]
            + source_line(frame.f_code.co_filename, frame.f_lineno)
        )


class Coverage:
    def __init__(self, reach: Reach) -> None:
        is_worthwhile = reach.unknown or len(reach.readings.all) > _FEW_READINGS
        self.ran: set[Block] | None = set() if is_worthwhile else None  # None if it is not known
        self._codes = reach.codes
        self._exposures = reach.exposures

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        outer, enter = sys.gettrace(), self._enter
        if outer is not None:  # a debugger or a coverage tool, which is to see the function
            self.ran = None
        if self.ran is None and not self._exposures:
            yield
            return
        # Python 3.12 reports instructions only if some frame has asked before the tracer is set.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(enter)
        try:
            yield
        finally:
            if sys.gettrace() is enter:
                sys.settrace(outer)
            else:
                self.ran = None

    def _enter(self, frame: FrameType, event: str, argument: object) -> Any:
        if (code := frame.f_code) not in self._codes:
            return None
        starts, seen = scan(code).block_starts, set[int]()
        exposures = [each for each in self._exposures if each[0].block[0] == code]

        def step(frame: FrameType, event: str, argument: object) -> Any:
            offset = frame.f_lasti
            if event == "opcode":
                seen.add(offset)
                for chain, builtin in exposures:
                    if offset == chain.offsets.start:
                        _check_exposure(chain, builtin, frame)
            elif event == "return" and self.ran is not None:
                self.ran |= {(code, starts[bisect.bisect(starts, each) - 1]) for each in (0, *seen)}
                self.ran = self.ran if seen else None
            return step

        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = step, False, True
        return step
