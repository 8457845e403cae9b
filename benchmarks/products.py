"""`a @ b` under kiln.jit, beside NumPy on the CPU and PyTorch on a GPU."""

import functools
import operator
import os
import subprocess
import sys

import numpy as np

import kiln
from benchmarks import gpu
from benchmarks.measure import Table, check, median_seconds

# The shapes of the operands, and whether the second is then transposed, as a layer's weights are.
CASES = {
    "square 64": ((64, 64), (64, 64), False),
    "square 1024": ((1024, 1024), (1024, 1024), False),
    "odd 1023": ((1023, 1023), (1023, 1023), False),
    "linear layer": ((8, 128, 768), (3072, 768), True),
    "vocabulary": ((256, 768), (50257, 768), True),
    "attention scores": ((8, 12, 256, 64), (8, 12, 256, 64), True),
    "one row": ((1, 4096), (4096, 4096), True),
    "many 4 x 4": ((100_000, 4, 4), (100_000, 4, 4), False),
}
# These run with Kiln's libraries off, as an exported object does that finds none.
GENERATED = {
    "square 2048": ((2048, 2048), (2048, 2048), False),
    **{name: CASES[name] for name in ("odd 1023", "linear layer", "attention scores")},
}


def _operands(name, make):
    left, right, transposed = (CASES | GENERATED)[name]
    return make(left), make(right).mT if transposed else make(right)


def _measure_cpu(name):
    random = np.random.default_rng(0)
    a, b = _operands(name, functools.partial(random.standard_normal, dtype=np.float32))
    call = functools.partial(kiln.jit(operator.matmul), a, b)
    check(name, call(), a.astype(np.float64) @ b.astype(np.float64), "float32")
    ours, theirs = median_seconds(call), median_seconds(lambda: a @ b)
    return ours * 1e6, theirs * 1e6, theirs / ours


def _measure_gpu(name):
    torch = gpu.torch
    a, b = _operands(name, functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16))
    call = functools.partial(kiln.jit(operator.matmul), a, b)
    check(name, call().double(), a.double() @ b.double(), "bfloat16")
    ours, theirs = gpu.device_seconds(call), gpu.device_seconds(lambda: a @ b)
    return ours * 1e6, theirs * 1e6, theirs / ours


def _compare(title, peer, names, measure):
    columns = {"Kiln, us": ".1f", f"{peer}, us": ".1f", "speed-up": ".2f"}
    return Table(title, columns).fill(names, measure)


def _compare_on_each_device(what, names):
    right = _compare(f"{what} on the CPU, float32", "NumPy", names, _measure_cpu)
    if gpu.is_available():
        title = f"{what} on the GPU, bfloat16: device time"
        right &= _compare(title, "PyTorch", names, _measure_gpu)
    return right


def run(_options):
    right = _compare_on_each_device("Matrix products", list(CASES))
    # A process looks for its libraries only once.
    off = {**os.environ, "KILN_BLAS_LIBRARY": "0", "KILN_CUBLASLT_LIBRARY": "0"}
    return subprocess.run([sys.executable, "-m", __name__], env=off).returncode == 0 and right


if __name__ == "__main__":
    sys.exit(not _compare_on_each_device("Products with no library", list(GENERATED)))
