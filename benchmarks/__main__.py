"""Runs Kiln's benchmarks. Every result is checked before it is timed."""

import argparse
import importlib
import os
import sys

from benchmarks.workloads import WORKLOADS

# Imported when they run, so that the CPU's figures are taken without PyTorch in the process.
SUITES = {
    "cpu": ("cpu", "run"),
    "gpu": ("gpu", "run"),
    "cpu-peers": ("peers", "run_cpu"),
    "gpu-peers": ("peers", "run_gpu"),
    "operations": ("operations", "run"),
    "lengths": ("lengths", "run"),
    "products": ("products", "run"),
    "calls": ("calls", "run"),
    "linking": ("compiling", "run_linking"),
    "cache": ("compiling", "run_cache"),
    "scaling": ("compiling", "run_scaling"),
    "models": ("models", "run"),
    "jobs": ("job_runs", "run"),
    "starts": ("starts", "run"),
    "saved": ("saved", "run"),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"suites ({', '.join(SUITES)}) and workloads ({', '.join(WORKLOADS)}); default: all",
    )
    parser.add_argument("--shrink", type=int, help="divides leading extents (CPU: 16, GPU: 1)")
    parser.add_argument("--chart", help="where the peers suites draw their chart, as x.svg")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in SUITES | WORKLOADS]:
        parser.error(f"unknown name {unknown[0]!r}")
    if options.shrink is not None and options.shrink < 1:
        parser.error("--shrink must be 1 or more")

    chosen = [name for name in options.names if name in WORKLOADS]
    options.workloads = chosen or list(WORKLOADS)
    suites = [name for name in options.names if name in SUITES]
    os.environ.update(CUDA_CACHE_DISABLE="1", KILN_CACHE="0")  # compile times are cold ones
    right = True
    for suite in suites or (["cpu", "gpu"] if chosen else SUITES):
        module, function = SUITES[suite]
        right &= getattr(importlib.import_module(f"benchmarks.{module}"), function)(options)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
