"""Kiln: a JIT compiler for fused tensor operations on CPUs and GPUs."""

from kiln import _core, _language
from kiln import gpu as gpu
from kiln._array import asarray as asarray
from kiln._core import Module as Module
from kiln._errors import Error as Error
from kiln._jit import jit as jit
from kiln._language import *  # noqa: F403
from kiln._program import Compiler as Compiler
from kiln._program import Program as Program
from kiln._program import load as load
from kiln._program import stats as stats
from kiln._program import synchronize as synchronize

__version__ = _core.RELEASE

__all__ = [
    "Compiler",
    "Error",
    "Module",
    "Program",
    "asarray",
    "gpu",
    "jit",
    "load",
    "stats",
    "synchronize",
]
__all__ += _language.__all__
