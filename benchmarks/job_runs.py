"""The jobs of benchmarks/jobs.py: the time of a step, its peak memory and the first call.

Each runs in eager PyTorch, under Inductor and under Kiln. Without a GPU they are made small.
"""

import argparse
import dataclasses
import functools
import importlib.util
import math
import sys

from benchmarks import race
from benchmarks.measure import seconds
from benchmarks.waits import Wait, wait_for

# Of a GPU's memory. The rest is for the contexts, and for error in the jobs' estimates.
_MEMORY_SHARE = 0.9


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    device: str
    is_small: bool

    @property
    def compile_cost(self):
        return 3 if self.name.startswith(("train", "decode")) else 1

    def __str__(self):
        return f"{self.name} on {self.device}" + (", small" if self.is_small else "")


class JobRun(race.Run):
    def __init__(self, case, backend, mode):
        super().__init__(case, backend, mode)
        from benchmarks.jobs import JOBS, Setup

        torch = self.torch
        if case.device == "cuda":
            torch.set_num_threads(1)  # idle ones would spin, beside the other processes
        torch.manual_seed(0)
        self._job = JOBS[case.name]
        steps = self._job.make(Setup(case.device, case.is_small))
        self._eager = self._step = steps(lambda function: function)
        if backend != "eager":
            options = {"backend": backend, "mode": mode, "dynamic": False}
            self._step = steps(functools.partial(torch.compile, **options))

    def step(self):
        result = self._step()
        if self.case.device == "cuda":
            self.torch.cuda.synchronize()
        return result

    def take_turn(self):
        """Steps are queued, as in a program, so that the host's work overlaps the device's."""
        if self.case.device == "cpu":
            return super().take_turn()
        self.step()
        count = math.ceil(race.TURN_SECONDS / seconds(self.step))

        def queued():
            for _ in range(count - 1):
                self._step()
            self.step()

        return seconds(queued) / count

    def compile(self):
        wait = Wait(math.nan, math.nan) if self.backend == "eager" else wait_for(self.step)
        for _ in range(race.WARM_CALLS[self.case.device]):
            self.step()
        self.refuse_scalar_inductor()
        self.torch.cuda.empty_cache()
        return wait

    def error(self):
        if self._job.draws and self.backend == "inductor":
            return math.nan
        results = []
        for step in (self._step, self._eager):
            self.torch.manual_seed(1)
            results.append(step().to(self.torch.float64, copy=True))
            self.torch.cuda.empty_cache()
        return self.distance(*results)


def _parse(arguments, names):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.job_runs", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)}; default: all")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU, if any")
    parser.add_argument("--size", choices=("small", "full"), help="default: full on a GPU")
    race.add_options(parser)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"unknown job {unknown[0]!r}")
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be 1 or more")
    return options


def main(arguments):
    import torch

    from benchmarks.jobs import JOBS, MODELS

    options = _parse(arguments, JOBS)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    is_small = options.size == "small" if options.size else device == "cpu"
    groups = []
    for name in options.names or [x for x in JOBS if device == "cuda" or not JOBS[x].needs_gpu]:
        case = Case(name, device, is_small)
        mode = race.REPLAY if options.replay and device == "cuda" and JOBS[name].replays else None
        modes = {backend: None if backend == "eager" else mode for backend in options.backends}
        groups.append([race.Worker(JobRun, case, *pair) for pair in modes.items()])
    if device == "cuda" and not is_small:
        budget = _MEMORY_SHARE * torch.cuda.get_device_properties(0).total_memory / 2**30
        waves = race.waves(groups, lambda worker: JOBS[worker.case.name].gib, budget)
    else:
        waves = race.waves(groups, lambda _: 1, options.jobs * race.WAITING)
    return race.race(waves, MODELS, options)


def run(_options):
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print("\nJobs: skipped, since PyTorch or transformers is not installed")
        return True
    return main([])


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
