"""Timing, checking and printing, for all the benchmarks."""

import statistics
import time
import types

import kiln

# By the type of a result: the error allowed in the root mean square, and in any one element, where
# it is relative to the element's size plus that of a typical one, since terms may cancel.
_TOLERANCES = {"float32": (1e-5, 1e-3), "float16": (2**-10, 2**-7), "bfloat16": (2**-7, 2**-4)}


class WrongResultError(Exception):
    pass


def check(name, result, reference, dtype):
    """Compares two NumPy arrays or two PyTorch tensors. `dtype` is what `result` was made in."""
    if tuple(result.shape) != tuple(reference.shape):
        raise WrongResultError(f"{name}: shape {result.shape}, not {reference.shape}")
    error = abs(result - reference)
    typical = float((reference * reference).mean()) ** 0.5
    average = float((error * error).mean()) ** 0.5 / typical
    worst = float((error / (abs(reference) + typical)).max())
    average_limit, worst_limit = _TOLERANCES[dtype]
    if not (average <= average_limit and worst <= worst_limit):
        raise WrongResultError(f"{name}: relative error {average:.2g}, at worst {worst:.2g}")


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work, budget=0.5):
    """Of at least 5 runs after a first one, and of as many more as fit into `budget` seconds."""
    work()
    times, end = [], time.perf_counter() + budget
    while len(times) < 5 or time.perf_counter() < end:
        times.append(seconds(work))
    return statistics.median(times)


def seconds_in_turns(works, turns=9):
    """The median seconds of each. They take short turns, so that a busy spell touches all alike."""
    rounds = [[median_seconds(work, budget=0.05) for work in works] for _ in range(turns)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def copy_of(function):
    """Dynamo keeps what it compiled with a function's code, so each backend gets a copy."""
    code, scope = function.__code__.replace(), function.__globals__
    return types.FunctionType(code, scope, None, function.__defaults__, function.__closure__)


class Table:
    """Prints rows as they are measured. `columns` maps each title to its format."""

    def __init__(self, title, columns):
        self._columns = columns
        self._rows = []
        print(f"\n{title}")
        self._print("", columns)

    def add(self, name, *values):
        self._rows.append(values)
        self._print(name, map(format, values, self._columns.values()))

    def fail(self, name, why):
        print(f"  {name:<22}FAILED: {why}", flush=True)

    def fill(self, names, measure):
        """Adds a row for each name and their geometric mean. Returns whether all were right."""
        for name in names:
            try:
                self.add(name, *measure(name))
            except (WrongResultError, kiln.Error) as error:
                self.fail(name, error)
        if len(self._rows) != len(names):
            return False
        if len(names) > 1:
            columns = zip(*self._rows, strict=True)
            self.add("geometric mean", *map(statistics.geometric_mean, columns))
        return True

    def _print(self, name, cells):
        widths = (max(len(title), 8) + 2 for title in self._columns)
        print(f"  {name:<22}" + "".join(map(str.rjust, cells, widths)), flush=True)
