"""Keeps sizes and numbers symbolic through `len(x)`, `float(n)`, `math.sqrt(n)` and `np.arange(n)`.

These insist on a real number, so each new value would compile again. Their stand-ins differ from
them only for a traced argument. A name is replaced only if the function does nothing but call it,
so `isinstance(p, float)` and `f is np.ones` keep their meaning.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from kiln._bytecode import Chain
from kiln._language import scalars
from kiln._language.scalars import Symbolic, SymbolicInt
from kiln._language.tensor import Tensor

_NUMPY_CONSTRUCTORS = ("arange", "empty", "eye", "full", "linspace", "ones", "tri", "zeros")


def _len(x: Any, /) -> int:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _of_one_number(real: Any, kind: type, traced: Callable[[Any], Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        is_traced = len(args) == 1 and not kwargs and issubclass(type(args[0]), kind)
        return traced(args[0]) if is_traced else real(*args, **kwargs)

    return function


def _holds_symbolic(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_symbolic, value))
    return isinstance(value, Symbolic)


def _constructor(real: Any, otherwise: Any) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        is_column_major = any(isinstance(each, str) and each == "F" for each in given)
        if is_column_major or not _holds_symbolic(given):
            return otherwise(*args, **kwargs)
        from kiln._language.numpy_dispatch import apply_function

        return apply_function(real, args, kwargs)

    return function


def _for_function(real: Any, held: Any) -> Any:
    if real is len:
        return _len
    if real is int:
        return _of_one_number(int, SymbolicInt, lambda n: n)
    if real is type:  # which would tell the stand-ins' results from the real ones
        return _of_one_number(type, Symbolic, lambda number: number.__class__)
    if real is float:
        return _of_one_number(float, Symbolic, scalars.to_float)
    for name in scalars.MATH_FUNCTIONS:
        if real is getattr(math, name):
            return _of_one_number(real, Symbolic, functools.partial(scalars.math_function, name))
    numpy = sys.modules.get("numpy")
    if numpy is not None and any(real is getattr(numpy, name) for name in _NUMPY_CONSTRUCTORS):
        return _constructor(real, held)
    return held


class _Overlay:
    """A module with some attributes replaced."""

    def __init__(self, module: object, replaced: dict[str, object]) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def only_calls(chains: list[Chain], depth: int = 0) -> bool:
    """Whether each calls what it finds `depth` attributes down."""
    return all(chain.is_called and len(chain.steps) == depth for chain in chains)


def stand_in(chains: list[Chain], value: Any, held: Any) -> Any:
    """For a variable whose real value is `value`, and which would otherwise hold `held`."""
    if value is not math and value is not sys.modules.get("numpy", math):
        return _for_function(value, held) if only_calls(chains) else held
    if not all(chain.steps and chain.steps[0][0] for chain in chains):
        return held
    replaced = {}
    for name in {chain.steps[0][1] for chain in chains} & vars(value).keys():
        if only_calls([chain for chain in chains if chain.steps[0][1] == name], depth=1):
            before = getattr(held, name)
            if (after := _for_function(getattr(value, name), before)) is not before:
                replaced[name] = after
    return _Overlay(held, replaced) if replaced else held
