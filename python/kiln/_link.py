"""From a call that no entry answered to an entry that does."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

from kiln import _array, _core, _devices
from kiln._array_guards import Guard
from kiln._errors import KilnValueError
from kiln._guards import Reads
from kiln._invoke import Site, trace_site
from kiln._language import creation, elementwise
from kiln._language.graph import is_numpy
from kiln._program import Compiler
from kiln._results import steps_of
from kiln._specialize import Arguments, Plan, describe_array
from kiln._trace import Trace
from kiln._tree import Tree

# Programs kept for traces that come out the same again, as after an array is rebound.
MAX_PROGRAMS = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    entry: _core.Entry
    plan: Plan
    guards: list[tuple[str, Guard]]
    summary: dict[str, str]  # of the call that it was made for

    def rank(self) -> int:
        """The more special a link, the faster, and the earlier it is tried."""
        return 0 if self.plan.exact else 1

    def changed(self) -> list[str]:
        """What the trace read that is now different."""
        return [path for path, guard in self.guards if not _core.guard_holds(guard)]


def _trace_call(
    site: Site, arguments: Arguments, plan: Plan, capture: Callable[[object], object] | None
) -> tuple[Trace, Tree]:
    def leaves_of(values: list[Any]) -> list[object]:
        leaves = list(site.tree.leaves)
        for index, (number, value) in enumerate(zip(arguments.leaf_numbers, values, strict=True)):
            scalar = arguments.scalars.get(index)
            if scalar is None:
                leaves[number] = value
            elif index in plan.scalars:
                typed = scalar.dtype is not None
                leaves[number] = elementwise.astype(value, scalar.dtype) if typed else value
        return leaves

    parameters = plan.parameters(arguments)
    return trace_site(site, parameters, leaves_of, exact_layouts=plan.exact, capture=capture)


def _trace_generally(
    site: Site, arguments: Arguments, plan: Plan
) -> tuple[Trace, Tree, Plan, bool]:
    """Traces with as little fixed as the function allows.

    Code that fails on a traced value may work on the real one: `np.linalg.inv(captured)`, or a size
    that goes to a C library. Also returns the plan followed, and if named arrays were traced.
    """
    captured_any = False

    def capture(array: object) -> object:
        nonlocal captured_any
        captured_any = True
        return creation.asarray(array)

    fixed = dataclasses.replace(plan, sizes=frozenset(), scalars=frozenset())
    try:
        return (*_trace_call(site, arguments, plan, capture), plan, True)
    except Exception:
        if not captured_any and plan == fixed:
            raise
    if captured_any and plan != fixed:
        with contextlib.suppress(Exception):
            return (*_trace_call(site, arguments, plan, None), plan, False)
    return (*_trace_call(site, arguments, fixed, None), fixed, not captured_any)


def _place_captures(traced: Trace, device: _devices.Device, name: str) -> list[object]:
    """Empties `traced.captures` into what an entry holds."""
    placed: list[object] = []
    while traced.captures:
        holder = [traced.captures.pop(0)]
        found = describe_array(holder[0], "", "a captured array").device
        if found == device:
            placed.append(holder[0])
        elif is_numpy(holder[0], "ndarray"):
            placed.append(_array.staged(holder, device))
        else:
            raise KilnValueError(
                f"{name}: runs on the device {_devices.device_name(device)}, but captures an array "
                f"on {_devices.device_name(found)}"
            )
    return placed


class Linker:
    """Makes the links of one function."""

    def __init__(self, *, replay: bool) -> None:
        self._replay = replay
        self._programs = collections.OrderedDict[tuple[str, bytes], _core.Function]()

    def link(
        self, site: Site, arguments: Arguments, plan: Plan, constants: tuple[object, ...]
    ) -> Link:
        named = ((p if p in site.parameter_names else None, v) for p, v in arguments.constants)
        reads = Reads(site.function, named)
        traced, returned, plan, arrays_traced = _trace_generally(site, arguments, plan)
        guards = reads.guards(traced, watch_all=not arrays_traced)

        devices = [array.device for array in arguments.arrays.values()] or [
            describe_array(array, "", "a captured array").device for array in traced.captures
        ]
        device = next((device for device in devices if device != _devices.CPU), _devices.CPU)
        captures = _place_captures(traced, device, site.name)
        fixed = (arguments.scalars.keys() - plan.scalars) | traced.fixed_floats
        entry = _core.Entry(
            function=self._compile(traced.module, site.name, _devices.device_name(device)),
            constants=constants,
            guards=tuple(guard for _, guard in guards),
            fixed=[(index, arguments.scalars[index].bits) for index in fixed],
            layouts=list(plan.layouts.items()),
            captures=tuple(captures),
            steps=returned.steps(lambda number: steps_of(traced.results[number])),
        )
        if self._replay and device != _devices.CPU:
            entry.replay()
        return Link(entry, plan, guards, arguments.summary)

    def _compile(self, module: _core.Module, name: str, target: str) -> _core.Function:
        key = target, hashlib.sha256(str(module).encode()).digest()
        if key not in self._programs:
            compiler = Compiler(target)
            compiler.add(module)
            self._programs[key] = compiler.link()[name]
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]
