"""Copies of a user's function whose variables hold stand-ins, for what no traced value can answer.

The function itself, and its module, are never changed.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import contextvars
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kiln import _core
from kiln._bytecode import Chain, is_library, scan
from kiln._language.indexing import reads_masks
from kiln._language.scalars import ValueNeededError
from kiln._language.storage import ElementsNeededError, MaskNeededError
from kiln._stand_ins import arrays, numbers
from kiln._trace import Trace

_T = TypeVar("_T")

# Gives what a variable should hold, from the chains that mention it and what it holds now.
_Replace = Callable[[list[Chain], Any], Any]

_for_arrays = contextvars.ContextVar[arrays.Extent | None]("for_arrays", default=None)
_for_numbers = contextvars.ContextVar("for_numbers", default=False)


def _variables(function: types.FunctionType) -> Iterator[tuple[list[Chain], Any]]:
    """The globals, builtins and closure variables that a copy of `function` may have its own of."""
    scanned = scan(function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    scope = collections.ChainMap(function.__globals__, vars(builtins))
    mentions = collections.defaultdict(list)
    for chain in filter(scanned.keeps, scanned.chains):
        mentions[chain.is_global, chain.name].append(chain)
    for (is_global, name), chains in mentions.items():
        try:
            value = scope[name] if is_global else cells[name].cell_contents
        except (KeyError, ValueError):  # a local variable, or one that is not yet assigned
            continue
        yield chains, value


def _copy(function: types.FunctionType, replace: _Replace) -> types.FunctionType:
    code, replaced = function.__code__, {}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for chains, value in _variables(function):
        if (stand_in := replace(chains, value)) is value:
            continue
        if chains[0].is_global:
            replaced[chains[0].name] = stand_in
        else:
            cells[chains[0].name] = types.CellType(stand_in)
    scope = {**function.__globals__, **replaced} if replaced else function.__globals__
    closure = tuple(cells.values())
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_traced_arrays(function: Any, capture: Callable[[object], object]) -> Any:
    """A copy of `function` that finds `capture(array)` in the variables that hold arrays.

    Without it, NumPy would compute `2 * weights` during the trace, and never again.
    """
    if not isinstance(function, types.FunctionType):
        return function

    def convert(value: object) -> object:
        return capture(value) if _core.classify(value)[0] == "array" else value

    def replace(chains: list[Chain], value: object) -> object:
        return value if all(chain.reads_only_metadata() for chain in chains) else convert(value)

    copy = _copy(function, replace)
    copy.__defaults__ = tuple(map(convert, function.__defaults__ or ()))
    copy.__kwdefaults__ = {name: convert(v) for name, v in (function.__kwdefaults__ or {}).items()}
    return copy


def _is_helper(value: object) -> bool:
    return isinstance(value, types.FunctionType) and not is_library(
        value.__globals__.get("__name__")
    )


def _needs_numbers(function: Any) -> bool:
    """Whether it, or a function that it calls by name, has a variable with such a stand-in."""
    pending, seen = [function], set()
    while pending:
        if isinstance(function := pending.pop(), _core.Dispatcher):
            function = vars(function)["__wrapped__"]
        if not _is_helper(function) or function in seen:
            continue
        seen.add(function)
        for chains, value in _variables(function):
            if numbers.stand_in(chains, value, value) is not value:
                return True
            if numbers.only_calls(chains):
                pending.append(value)
    return False


def _replace(chains: list[Chain], value: Any) -> Any:
    if _is_helper(value):
        if not _for_arrays.get() and not (numbers.only_calls(chains) and _needs_numbers(value)):
            return value
        return functools.wraps(value)(lambda *args, **kwargs: applied_to(value)(*args, **kwargs))
    held = arrays.stand_in(chains, value, extent) if (extent := _for_arrays.get()) else value
    return numbers.stand_in(chains, value, held) if _for_numbers.get() else held


def applied_to(function: Any) -> Any:
    """`function` with the stand-ins of this attempt, which reach the functions that it names."""
    is_active = _for_arrays.get() or _for_numbers.get()
    if is_active and isinstance(function, types.MethodType):
        return types.MethodType(applied_to(function.__func__), function.__self__)
    if is_active and type(function) is functools.partial:
        return functools.partial(applied_to(function.func), *function.args, **function.keywords)
    return _copy(function, _replace) if is_active and _is_helper(function) else function


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _until_it_works(attempt: Callable[[], _T]) -> _T:
    """Each failure that reading masks or stand-ins for NumPy can mend turns them on."""
    try:
        return attempt()
    except Exception as error:
        kinds = {type(error), type(error.__cause__)}  # the function may have raised its own
        is_for_mask = MaskNeededError in kinds and not reads_masks.get()
        is_for_array = ElementsNeededError in kinds and not _for_arrays.get()
        if not (is_for_mask or is_for_array) or "numpy" not in sys.modules:
            raise
    if is_for_mask:
        with _set(reads_masks, True):
            return _until_it_works(attempt)
    failures = []
    for extent in arrays.Extent:
        try:
            with _set(_for_arrays, extent):
                return _until_it_works(attempt)
        except Exception as error:
            failures.append(error)
    try:
        raise failures[0]
    finally:
        failures.clear()  # a cycle through the traceback would keep the arguments alive


def best_trace(function: object, attempt: Callable[[], tuple[Trace, _T]]) -> tuple[Trace, _T]:
    """Traces `function` as it is, and again with stand-ins only if that failed or fixed values."""

    def with_numbers() -> tuple[Trace, _T]:
        with _set(_for_numbers, True):
            return _until_it_works(attempt)

    try:
        plain = _until_it_works(attempt)
    except ValueNeededError:
        if not _needs_numbers(function):
            raise
    else:
        if plain[0].fixed_count == 0 or not _needs_numbers(function):
            return plain
        try:
            return min(plain, with_numbers(), key=lambda made: made[0].fixed_count)
        except Exception:  # it needed the real thing, as in np.sort(np.arange(n))
            return plain
    return with_numbers()
