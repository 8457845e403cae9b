"""Other libraries, which are imported on first use so that `import kiln` stays quick."""

from __future__ import annotations

import functools
from typing import Any

from kiln._errors import KilnTypeError


def numpy() -> Any:
    import numpy

    return numpy


def numpy_lacks(name: str) -> bool:
    """Whether NumPy knows the element type only from ml_dtypes."""
    return name.startswith(("bfloat", "float8"))


def numpy_dtype(name: str) -> Any:
    if numpy_lacks(name):
        try:
            import ml_dtypes  # noqa: F401  # it teaches NumPy the name
        except ImportError:
            raise KilnTypeError(f"NumPy has no {name} without the package ml_dtypes") from None
    return numpy().dtype(name)


def torch() -> Any:
    import torch

    return torch


@functools.cache
def torch_saturates_e4m3() -> bool:
    """Whether PyTorch makes the greatest float8_e4m3fn of what is too great. 2.11 makes NaN."""
    import concurrent.futures

    def convert() -> float:
        infinity = torch().full((), float("inf"), dtype=torch().float32, device="cpu")
        return float(infinity.to(torch().float8_e4m3fn).float())

    # A new thread has none of the modes in which a function is traced.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(convert).result() > 0


def cupy() -> Any:
    import cupy

    return cupy
