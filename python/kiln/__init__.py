"""Kiln: a JIT compiler for fused tensor operations on CPUs and GPUs."""

from kiln import _core, _hooks, _namespace, _with_torch
from kiln import gpu as gpu
from kiln import random as random
from kiln._array import asarray as asarray
from kiln._base.program import Compiler as Compiler
from kiln._base.program import Program as Program
from kiln._base.program import load as load
from kiln._base.program import stats as stats
from kiln._base.program import synchronize as synchronize
from kiln._core import Module as Module
from kiln._errors import Error as Error
from kiln._jit.function import jit as jit
from kiln._namespace import *  # noqa: F403
from kiln._with_torch import profile as profile

_hooks.install()
_core.hooks.from_torch = _with_torch.from_torch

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
    "profile",
    "random",
    "stats",
    "synchronize",
]
__all__ += _namespace.__all__
