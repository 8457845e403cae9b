"""Eager PyTorch and its compilers on one case, each in a process of its own with empty caches.

Several compile at once, which lengthens all their first calls. Then they are timed in short turns,
one at a time.
"""

import concurrent.futures
import contextlib
import math
import multiprocessing
import os
import statistics
import tempfile
import time

from benchmarks.measure import Table, WrongResultError, seconds

BACKENDS = ("eager", "inductor", "kiln")
REPLAY = "reduce-overhead"

# Processes that wait for their turn, for each one that may compile. Each holds a model.
WAITING = 4

# The root mean square error allowed against eager, relative to that of the values.
_TOLERANCES = {"cpu": 1e-4, "cuda": 0.05}

# Enough for either compiler to have captured its graphs.
WARM_CALLS = {"cpu": 1, "cuda": 5}

# Short, so that the compilers meet the same state of a host whose speed drifts.
TURN_SECONDS = 0.08


class Run:
    """One case under one backend. A subclass has `step`, which waits for the device, and:

    - `compile`, which makes the first calls, and returns the Wait of the very first;
    - `error`, which gives the `distance` of a step's result from eager's.
    """

    def __init__(self, case, backend, mode):
        import torch

        self.torch, self.case, self.backend, self.mode = torch, case, backend, mode

    def distance(self, got, expected):
        """Raises if it is too great."""
        error = float((got - expected).norm() / expected.norm())
        if not error <= _TOLERANCES[self.case.device]:
            raise WrongResultError(f"relative error {error:.2g} against eager")
        return error

    def refuse_scalar_inductor(self):
        if (self.backend, self.case.device) == ("inductor", "cpu"):
            from torch._inductor.cpu_vec_isa import valid_vec_isa_list

            if not valid_vec_isa_list():
                raise RuntimeError("Inductor found no vector instructions, so it would mislead")

    def take_turn(self):
        """The median seconds of a call, after one that wakes the process."""
        self.step()
        times, end = [], time.perf_counter() + TURN_SECONDS
        while not times or time.perf_counter() < end:
            times.append(seconds(self.step))
        return statistics.median(times)

    def peak_bytes(self):
        """Above what was allocated before, so without the weights."""
        torch = self.torch
        if self.mode is not None:
            return math.nan  # a captured graph keeps its memory between calls
        if self.case.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step()
            peak = torch.cuda.max_memory_allocated() - before
            torch.cuda.empty_cache()  # for the cases that are yet to be timed
            return peak
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
        ) as profile:
            self.step()
        events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
        held = peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            held += event.nbytes()
            peak = max(peak, held)
        return peak


def _serve(connection, kind, *what):
    """Answers each name of a method of a Run with its result, or a failure with its text."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
        os.environ.update(KILN_CACHE="1", KILN_CACHE_DIR=f"{caches}/kiln", CUDA_CACHE_DISABLE="1")
        try:
            run = kind(*what)
            while method := connection.recv():
                connection.send(getattr(run, method)())
        except EOFError:
            pass
        except Exception as error:
            connection.send(f"{type(error).__name__}: {error}")


class Worker:
    """A Run in another process. Once that has failed, every figure is NaN.

    A case has a `device`, a `name` for the summary, and a `compile_cost` relative to other cases.
    """

    def __init__(self, kind, case, backend, mode=None):
        self.case, self.backend, self.mode = case, backend, mode
        self.name = f"{backend}, replay" if mode else backend
        self.failure = None
        self.wait = None
        self._kind = kind
        self._connection = self._process = None

    def start(self, context):
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._kind, self.case, self.backend, self.mode)
        )
        self._process.start()
        theirs.close()
        self.wait = self.ask("compile")

    def ask(self, method):
        if self.failure is None:
            try:
                self._connection.send(method)
                answer = self._connection.recv()
            except (EOFError, OSError):
                answer = "its process died"
            if not isinstance(answer, str):
                return answer
            self.failure = answer
        return math.nan

    def stop(self):
        if self._process is not None:
            with contextlib.suppress(OSError):
                self._connection.send(None)

    def join(self):
        if self._process is not None:
            self._process.join()


def _measure(workers, rounds):
    """Prints one case's table. Returns Kiln's rows of the summary."""
    table = Table(
        str(workers[0].case),
        dict.fromkeys(["first call s", "tracing s", "backend s", "ms a call"], ".2f")
        | {"peak MiB": ".1f", "error": ".0e"},
    )
    errors = [worker.ask("error") for worker in workers]
    turns = [[worker.ask("take_turn") for worker in workers] for _ in range(rounds)]
    figures = {}
    for worker, error, times in zip(workers, errors, zip(*turns, strict=True), strict=True):
        latency, peak = statistics.median(times) * 1e3, worker.ask("peak_bytes") / 2**20
        figures[worker.backend, worker.mode] = latency, peak
        if worker.failure is None:
            table.add(worker.name, *worker.wait, worker.wait.backend, latency, peak, error)
        else:
            table.fail(worker.name, worker.failure[:500])
    eager_latency, _ = figures.get(("eager", None), (math.nan, math.nan))
    rows = []
    for (backend, mode), (latency, peak) in figures.items():
        if backend == "kiln" and ("inductor", mode) in figures:
            their_latency, their_peak = figures["inductor", mode]
            name = workers[0].case.name + (", replay" if mode else "")
            memory = peak / their_peak if their_peak else math.nan
            rows.append((name, their_latency / latency, memory, eager_latency / latency))
    return rows


def waves(groups, cost, budget):
    """Packs the groups, in order, into lists whose workers together cost at most `budget`."""
    wave, spent = [], 0
    for group in groups:
        own = sum(map(cost, group))
        if wave and spent + own > budget:
            yield wave
            wave, spent = [], 0
        wave.append(group)
        spent += own
    yield wave


def _likely_compile_seconds(worker):
    return (3 if worker.backend == "inductor" else 1) * worker.case.compile_cost


def race(all_waves, models, options):
    """Runs each wave: a list of the workers of each of some cases. Returns whether Kiln was right.

    `models` are the names in `transformers` of those that the cases use.
    """
    # Workers are forked from a process that has only imported these, which takes many seconds.
    context = multiprocessing.get_context("forkserver")
    modules = [f"transformers.models.{name}.modeling_{name}" for name in models]
    context.set_forkserver_preload(["torch._dynamo", *modules])
    rows, is_right = [], True
    for wave in all_waves:
        workers = [worker for group in wave for worker in group]
        workers.sort(key=_likely_compile_seconds, reverse=True)
        try:
            with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
                list(pool.map(lambda worker: worker.start(context), workers))
            for group in wave:
                rows += _measure(group, options.rounds)
        finally:
            for worker in workers:
                worker.stop()
        for worker in workers:
            worker.join()
        is_right &= not any(each.failure for each in workers if each.backend == "kiln")
    if rows:
        columns = dict.fromkeys(["speed-up", "peak memory", "over eager"], ".2f")
        summary = Table("Kiln against Inductor", columns)
        for row in rows:
            summary.add(*row)
    return is_right


def add_options(parser):
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument(
        "--no-replay", dest="replay", action="store_false", help=f"leaves out mode={REPLAY!r}"
    )
    parser.add_argument("--rounds", type=int, default=11, help="turns of each process")
    jobs = max(len(os.sched_getaffinity(0)) // 2, 1)
    parser.add_argument(
        "--jobs", type=int, default=jobs, help="compiles at once; use 1 to measure first calls"
    )
