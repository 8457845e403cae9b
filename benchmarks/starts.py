"""The time to the first result of a job in a new process, with what an earlier one has left.

Importing PyTorch and making the model are not counted. Without a GPU the jobs are made small.
"""

import argparse
import functools
import importlib.util
import inspect
import json
import os
import subprocess
import sys
import tempfile

from benchmarks.measure import Table, seconds

_JOBS = ("decode", "train_llama")
_BACKENDS = ("kiln", "inductor")
# A later start must give the first one's result, but for sums that atomics put in another order.
_TOLERANCE = 1e-3


def _ahead_of_time(torch, backend, path, target):
    """Compiles at the first call and saves the function, or loads it if it was saved."""
    # The model that it closes over stays outside the file. Its guards cannot all be pickled.
    cells = (cell.cell_contents for cell in target.__closure__)
    outside, made = dict(zip(target.__code__.co_freevars, cells, strict=True)), []

    def keeps(guards):
        return [guard.name in inspect.signature(target).parameters for guard in guards]

    def call(*args, **kwargs):
        if not made and os.path.exists(path):
            with open(path, "rb") as file:
                options = {"f_globals": target.__globals__, "external_data": outside}
                made.append(torch.compiler.load_compiled_function(file, **options))
        elif not made:
            options = {"backend": backend, "fullgraph": True, "options": {"guard_filter_fn": keeps}}
            with torch._dynamo.config.patch(enable_aot_compile=True):
                made.append(torch.compile(target, **options).aot_compile((args, kwargs)))
            made[0].save_compiled_function(path, outside)
        return made[0](*args, **kwargs)

    return call


def _start(name, backend, device, path):
    """Runs in the new process, and prints the seconds and the norm of the result."""
    import torch
    import torch._dynamo

    from benchmarks.jobs import JOBS, Setup

    torch.manual_seed(0)
    steps = JOBS[name].make(Setup(device, device == "cpu"))
    if path:
        step = steps(functools.partial(_ahead_of_time, torch, backend, path))
    else:
        step = steps(functools.partial(torch.compile, backend=backend, dynamic=False))
    if device == "cuda":
        torch.cuda.synchronize()
    results = []
    spent = seconds(lambda: results.append(step().double().norm().item()))
    print(json.dumps([spent, *results]))


def _two_starts(name, backend, device, *, from_file=False):
    """The seconds of a process with empty caches, and of the next."""
    with tempfile.TemporaryDirectory() as folder:
        caches = ("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        settings = {each: os.path.join(folder, each) for each in caches} | {"KILN_CACHE": "1"}
        path = os.path.join(folder, "function") if from_file else ""
        command = [sys.executable, "-m", __spec__.name, "--start", name, backend, device, path]
        printed = [subprocess.check_output(command, env=os.environ | settings) for _ in range(2)]
    (cold, first), (warm, second) = (json.loads(each.splitlines()[-1]) for each in printed)
    if not abs(second - first) <= _TOLERANCE * abs(first):
        raise RuntimeError(f"{name} under {backend} gave {first}, and then {second}")
    return cold, warm


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.starts", description=__doc__)
    parser.add_argument("names", nargs="*", default=_JOBS, help="of benchmarks/jobs.py")
    parser.add_argument("--backends", nargs="+", choices=_BACKENDS, default=_BACKENDS)
    parser.add_argument("--start", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.start:
        _start(*options.start)
        return True
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    table = Table(
        f"Seconds to the first result on {device}.",
        {"first process": ".2f", "second process": ".2f"},
    )
    for name in options.names:
        for backend in options.backends:
            table.add(f"{name}, {backend}", *_two_starts(name, backend, device))
        if name.startswith("decode") and "kiln" in options.backends:
            table.add(f"{name}, aot_compile", *_two_starts(name, "kiln", device, from_file=True))
    return True


def run(_options):
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print("\nStarts: skipped, since PyTorch or transformers is not installed")
        return True
    return main([])


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
