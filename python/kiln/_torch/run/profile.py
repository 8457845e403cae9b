"""Lists the kernels and fallbacks that run, with the times that torch.profiler measures."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from kiln import _core
from kiln._base.torch_compat import is_profiling
from kiln._errors import KilnRuntimeError
from kiln._torch.translate.sources import SOURCES, CallSource

# A function's address, a kernel's name or none for a call, its tensor or place, and its bytes.
_Listed = Sequence[tuple[int, str, int, float]]

_EVENT = re.compile(r"kiln step (\d+)")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OFFER = "kiln_library_product"
# Well past a last-level cache, yet little beside a model.
_COPIED_BYTES = 2**27


@dataclasses.dataclass
class Step:
    """One place in a compiled function, over all the times that it ran."""

    name: str
    source: str  # "file:line"; empty if unknown
    reason: str | None  # why PyTorch runs it; None for a kernel of Kiln's
    calls: int = 0
    seconds: float = 0.0
    bytes: float = 0.0  # read and written; 0 if unknown
    copy_rate: float = 0.0  # of its device, in bytes read and written each second

    @property
    def share(self) -> float | None:
        """Its rate over that of a copy."""
        return self.bytes / self.seconds / self.copy_rate if self.bytes and self.seconds else None


class Profile(list[Step]):
    """The steps, slowest first, once the block has ended."""

    def __str__(self) -> str:
        rows = [("us", "calls", "of copy", "step", "source", "")]
        for step in self:
            share = "" if step.share is None else f"{step.share:.0%}"
            numbers = f"{step.seconds * 1e6:.1f}", str(step.calls), share
            rows.append((*numbers, step.name, os.path.basename(step.source), step.reason or ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{side}{n}}}" for side, n in zip(">>><<<", widths, strict=True))
        return "\n".join(layout.format(*row).rstrip() for row in rows)


@functools.cache
def _copy_rate(device: torch.device) -> float:
    source = torch.ones(_COPIED_BYTES // 4, dtype=torch.int32, device=device)
    target = torch.zeros_like(source)
    # A GPU's batch is long enough to hide the wait for it.
    count, wait = (1, lambda: None) if source.is_cpu else (20, torch.cuda.synchronize)
    times = []
    for _ in range(3):
        wait()
        started = time.perf_counter()
        for _ in range(count):
            target.copy_(source)
        wait()
        times.append((time.perf_counter() - started) / count)
    return 2 * _COPIED_BYTES / min(times)


def _users_line(stack: str) -> str:
    """The innermost frame outside PyTorch, such as the line that calls a layer."""
    frames = _FRAME.findall(stack)
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + os.sep)]
    return ":".join((own or frames or [()])[-1])


def _is_declined(listed: _Listed, offer: int) -> bool:
    """Whether no library took the product, so that the next step is a kernel that stores it."""
    (address, _, tensor, _), *following = listed[offer : offer + 2]
    return any(
        (at, to) == (address, tensor) and name not in ("", _OFFER) for at, name, to, _ in following
    )


def _steps(listed: _Listed, events: Sequence[Any]) -> list[Step]:
    steps: dict[object, Step] = {}
    for event in events:
        if not (named := _EVENT.fullmatch(event.name)) or event.device_type != DeviceType.CPU:
            continue
        number = int(named[1])
        address, name, place, moved = listed[number]
        if name == _OFFER and _is_declined(listed, number):
            continue
        sources, reason = SOURCES.get(address), None
        stack = sources.stacks.get(place, "") if sources else ""
        if not name:
            call = sources.calls[place] if sources else CallSource("call", "unknown", "", 0)
            name, reason, stack, moved = call
        step = steps.setdefault((address, name, place), Step(name, _users_line(stack), reason))
        on_gpu = event.device_time_total > 0
        step.calls += 1
        step.seconds += (event.device_time_total if on_gpu else event.cpu_time_total) / 1e6
        step.bytes += moved
        step.copy_rate = _copy_rate(torch.device("cuda" if on_gpu else "cpu"))
    return sorted(steps.values(), key=lambda step: -step.seconds)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    if is_profiling() or not _core.open_listing():
        raise KilnRuntimeError("kiln.profile cannot run inside itself or inside torch.profiler")
    steps = Profile()
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * torch.cuda.is_available()]
    try:
        with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
            yield steps
    finally:
        listed = _core.close_listing()
    steps += _steps(listed, profiler.events())
