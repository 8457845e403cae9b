"""Python's view of the GPU simulator, which stands in for the libraries of both vendors.

cuda:0 is an sm_90, cuda:1 the same with 64 lanes in a warp, and cuda:2 an sm_80. hip:0 is a gfx942,
with 64 lanes, and hip:1 a gfx1100, with 32.
"""

import contextlib
import ctypes
from pathlib import Path
from typing import NamedTuple

LIBRARY = Path(__file__).resolve().parents[2] / "build/dev/tests/simulator/libkiln_simulator.so"


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    device: int
    stream: int


class Simulator:
    def __init__(self):
        self._library = ctypes.CDLL(str(LIBRARY))

    def _call(self, name, result, *arguments):
        function = getattr(self._library, f"kiln_simulator_{name}")
        function.restype = result
        return function(*map(ctypes.c_int64, arguments))

    def _take(self, record):
        lines = self._call(f"take_{record}", ctypes.c_char_p).decode().splitlines()
        return [line.split() for line in lines]

    def take_launches(self):
        """The launches since the last time that they were taken."""
        return [Launch(name, *map(int, numbers)) for name, *numbers in self._take("launches")]

    def take_waits(self):
        """A pair (working, waiting) for each time that one stream was made to wait for another."""
        return [tuple(map(int, streams)) for streams in self._take("waits")]

    def compiles(self):
        return self._call("compiles", ctypes.c_int64)

    def driver_calls(self):
        return self._call("driver_calls", ctypes.c_int64)

    def live_allocations(self):
        return self._call("live_allocations", ctypes.c_int64)

    def live_modules(self):
        return self._call("live_modules", ctypes.c_int64)

    def live_graphs(self):
        return self._call("live_graphs", ctypes.c_int64)

    def device_waits(self, device=0):
        """How often the host has waited for all of its streams."""
        return self._call("device_waits", ctypes.c_int64, device)

    def pool_bytes(self, device=0):
        """What its pool has taken from it, in use or not."""
        return self._call("pool_bytes", ctypes.c_int64, device)

    def fail_driver_call(self, n):
        """Makes the nth driver call from now fail, counting from 1. 0 takes that back."""
        self._call("fail_driver_call", None, n)

    def fail_next_compile(self):
        self._call("fail_next_compile", None)

    def prepend_to_sources(self, text):
        self._library.kiln_simulator_prepend_to_sources(text.encode())

    def take_ranges(self):
        """A pair (depth, name) for each profiler range."""
        return [(int(depth), " ".join(name)) for depth, *name in self._take("ranges")]

    def live_communicators(self):
        return self._call("live_communicators", ctypes.c_int64)

    def product_handles(self):
        return self._call("product_handles", ctypes.c_int64)

    def product_plans(self):
        """How often cuBLASLt has been asked to choose a kernel."""
        return self._call("product_plans", ctypes.c_int64)

    @contextlib.contextmanager
    def _on(self, device):
        previous, context = ctypes.c_void_p(), ctypes.c_void_p()
        self._library.cuCtxGetCurrent(ctypes.byref(previous))
        self._library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        self._library.cuCtxSetCurrent(context)
        yield
        self._library.cuCtxSetCurrent(previous)

    def create_stream(self, device=0):
        """A new stream's handle, as `__dlpack__(stream=)` takes it."""
        stream = ctypes.c_void_p()
        with self._on(device):
            self._library.cuStreamCreate(ctypes.byref(stream), 1)
        return stream.value

    def synchronize_slowly(self, microseconds):
        """The driver's status after a wait for the whole of cuda:0, made without the GIL."""
        with self._on(0):
            return self._call("synchronize_slowly", ctypes.c_int, microseconds)
