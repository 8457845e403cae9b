"""Runs the GPU tests under NVIDIA's compute-sanitizer, a process for each file and tool."""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parent / "python"

# Those that make kernels. The rest mostly start processes, or run PyTorch's own kernels.
FILES = [
    "compiler/templates",
    "compiler/workloads",
    "compiler/differential",
    "language/reductions",
    "language/shapes",
    "language/symbols",
    "language/idioms",
    "language/elementwise",
    "compiler/products",
    "compiler/few_rows",
    "compiler/attention",
    "compiler/tiles_on_gpu",
    "compiler/scans",
    "compiler/scatters",
    "compiler/sorts",
    "compiler/windows",
    "gpu/handwritten",
    "gpu/replay",
    "torch/composites",
    "jit/jit",
    "jit/arrays",
]


def check(tool, name, seconds):
    """Prints one line, and after a failure the whole output. True if nothing was found."""
    # Kiln asks the driver questions whose answer may be an error.
    options = ["--report-api-errors", "no"] if tool == "memcheck" else []
    limit = ["timeout", "--foreground", str(seconds)] if seconds else []
    # PyTorch's allocator would hide the ends of its tensors inside large blocks.
    settings, chosen = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "not cpu"
    # It does not get through cuBLASLt's kernels, so Kiln's take their place and there are no plans.
    if tool == "racecheck":
        settings["KILN_CUBLASLT_LIBRARY"] = "0"
        chosen += " and not large_products and not threads_share_plans"
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen]
    started = time.monotonic()
    finished = subprocess.run(
        [
            *limit,
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "9",
            *options,
            *pytest,
            TESTS / f"{name.replace('/', '/test_')}.py",
        ],
        env={**os.environ, **settings},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    summary = re.findall(r"\d+ (?:passed|failed)|SUMMARY: .*", finished.stdout)
    report = f"{tool} {name}, {time.monotonic() - started:.0f} s: {', '.join(summary)}"
    if finished.returncode != 0:
        findings = "".join(re.findall(r"=====+ .*\n", finished.stdout)[:30])
        report += f"\nexit status {finished.returncode}\n{findings}{finished.stdout[-3000:]}"
    print(report, flush=True)
    return finished.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="A/B stands for A/test_B.py")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--seconds", type=int, help="after which a process fails")
    options = parser.parse_args()
    runs = [(tool, name) for name in options.files for tool in ("memcheck", "racecheck")]
    with ThreadPoolExecutor(options.jobs) as pool:
        return 0 if all(list(pool.map(lambda run: check(*run, options.seconds), runs))) else 1


if __name__ == "__main__":
    sys.exit(main())
