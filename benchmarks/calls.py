"""What a small call costs the host, with its result allocated, beside one eager operation."""

import statistics
import timeit

import numpy as np

import kiln
from benchmarks import gpu
from benchmarks.compiling import link
from benchmarks.measure import Table, check, copy_of

SIZE = 64

# Few enough that a GPU's queue does not fill.
CALLS = 500
ROUNDS = 41


def _multiply_add(x, y):
    return x * y + 1


def _microseconds(functions, x, y, wait):
    timers = [timeit.Timer("f(x, y)", globals={"f": f, "x": x, "y": y}) for f in functions]
    # In turns, so that a busy moment of the machine touches all alike.
    rounds = [[(wait(), timer.timeit(CALLS))[1] for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(column) / CALLS * 1e6 for column in zip(*rounds, strict=True)]


def _measure(table, name, eager, target, x, y, wait=lambda: None):
    spec = kiln.Spec((SIZE,), "float32")
    program = link(target, [kiln.jit(_multiply_add).module(spec, spec, name="f")])
    functions = [
        eager,
        kiln.jit(_multiply_add),
        kiln.jit(_multiply_add, dynamic=True),
        program["f"],
    ]
    for function in functions[1:]:
        check(name, function(x, y), _multiply_add(x, y), "float32")
    times = _microseconds(functions, x, y, wait)
    table.add(name, *times, times[1] / times[0])


def _measure_compiled(torch, x, y):
    table = Table(
        "The same under torch.compile, whose own share is what a backend that does nothing takes.",
        dict.fromkeys(["nothing", "inductor", "kiln", "kiln / inductor"], ".2f"),
    )

    def nothing(_graph, _inputs):
        return lambda x, _y: (x,)

    for device in ("cpu", "cuda") if gpu.is_available() else ("cpu",):
        x, y = x.to(device), y.to(device)
        backends = (nothing, "inductor", "kiln")
        functions = [torch.compile(copy_of(_multiply_add), backend=each) for each in backends]
        functions[0](x, y)
        for function in functions[1:]:
            check(device, function(x, y), _multiply_add(x, y), "float32")
        wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        times = _microseconds(functions, x, y, wait)
        table.add(f"PyTorch, {device.upper()}", *times, times[2] / times[1])


def run(options):
    table = Table(
        f"Microseconds for x * y + 1 on {SIZE} elements, and for the library's own add.",
        dict.fromkeys(["add", "jit", "symbolic", "program", "jit / add"], ".2f"),
    )
    x, y = np.random.default_rng(0).standard_normal((2, SIZE), np.float32)
    _measure(table, "NumPy", np.add, "cpu", x, y)
    if torch := gpu.torch:
        x, y = torch.tensor(x), torch.tensor(y)
        _measure(table, "PyTorch, CPU", torch.add, "cpu", x, y)
        if gpu.is_available():
            wait = torch.cuda.synchronize
            _measure(table, "PyTorch, CUDA", torch.add, "cuda", x.cuda(), y.cuda(), wait)
        _measure_compiled(torch, x, y)
    return True
