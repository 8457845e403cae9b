"""Hands the extension what it needs of Python code. pybind/support/hooks.h says what each is."""

from kiln import _array, _core, _errors
from kiln._base import libraries, torch_compat
from kiln._language.core.signature import signature_from


def install() -> None:
    hooks = _core.hooks
    hooks.errors = _errors
    hooks.array_type = _array.Array
    hooks.asarray = _array.asarray
    hooks.hand_over = _array.hand_over
    hooks.torch = libraries.torch
    hooks.cupy = libraries.cupy
    hooks.numpy_dtype = libraries.numpy_dtype
    hooks.torch_compat = torch_compat
    hooks.signature = signature_from
